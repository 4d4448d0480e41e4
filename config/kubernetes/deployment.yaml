# kubectl create secret generic pti --from-literal=api-key=YOUR_KEY
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pti
spec:
  replicas: 2
  # Longer than the startup probe allows. The default of 10 minutes would call a slow download a failure.
  progressDeadlineSeconds: 2100
  # An update needs no spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: pti }
  template:
    metadata:
      labels: { app: pti }
    spec:
      # A service named pti would otherwise set PTI_PORT to its URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop pause, the server's 60 s of grace, and a margin.
      terminationGracePeriodSeconds: 75
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: pti
          # Push the Dockerfile's default target to your registry, and name it here.
          image: pti-server:cuda
          env:
            - { name: PTI_MODEL, value: HuggingFaceTB/SmolVLM-500M-Instruct }
            - { name: PTI_LOG_FORMAT, value: json }
            - name: PTI_API_KEY
              valueFrom:
                secretKeyRef: { name: pti, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
          # Half an hour, to download and load the model.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 20
            failureThreshold: 6
          lifecycle:
            # Routes learn that the pod is leaving before it starts to refuse.
            preStop:
              exec: { command: [sleep, "10"] }
      volumes:
        # A claim here would spare each new pod the download.
        - { name: models, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: pti
spec:
  selector: { app: pti }
  ports:
    - { name: http, port: 8000, targetPort: http }

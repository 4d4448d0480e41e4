# PTI_API_KEY=your-key docker compose --profile gpu up    (or --profile cpu)

x-server: &server
  environment:
    PTI_API_KEY: ${PTI_API_KEY:?set PTI_API_KEY to the key that clients must send}
    PTI_MODEL: ${PTI_MODEL:-}
    PTI_DTYPE: ${PTI_DTYPE:-}
    HF_TOKEN:
  volumes: ["models:/models"]
  networks:
    default:
      aliases: [pti]
  restart: unless-stopped
  # Longer than the server's own grace period.
  stop_grace_period: 75s

services:
  pti-gpu:
    <<: *server
    profiles: [gpu]
    image: pti-server:cuda
    build: { context: ., target: cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  pti-cpu:
    <<: *server
    profiles: [cpu]
    image: pti-server:cpu
    build: { context: ., target: cpu }

  gateway:
    profiles: [gpu, cpu]
    image: nginx:1.28.0-alpine
    ports: ["${GATEWAY_PORT:-8080}:8080"]
    volumes: ["./config/nginx.conf:/nginx.conf:ro"]
    # With `resolve`, nginx follows a restarted server to its new address. The file leaves that out,
    # since an nginx before 1.27.3 would refuse it.
    command:
      - sh
      - -c
      - sed 's/pti:8000/& resolve/' /nginx.conf > /etc/nginx/nginx.conf && exec nginx -g 'daemon off;'
    depends_on:
      pti-gpu: { condition: service_started, required: false }
      pti-cpu: { condition: service_started, required: false }
    restart: unless-stopped
    stop_grace_period: 75s

volumes:
  models:

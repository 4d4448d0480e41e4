# syntax=docker/dockerfile:1
#
#   docker build -t pti-server:cuda .
#   docker build -t pti-server:cpu --target cpu .
#
# The CPU image names no architecture, so --platform may be linux/amd64 or linux/arm64.

FROM rust:1.95.0-slim-bookworm AS rust

FROM rust AS build-cpu
WORKDIR /build
# The dependencies are a layer of their own, which a change to the source leaves alone.
COPY Cargo.toml Cargo.lock ./
RUN mkdir src && echo 'fn main() {}' > src/main.rs && cargo build --release --locked
COPY . .
RUN touch src/main.rs && cargo build --release --locked

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build-cuda
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
# With the capability given, nothing asks for a GPU. Code for 8.0 loads on every later one.
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH \
    CUDA_COMPUTE_CAP=80
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
RUN mkdir src && echo 'fn main() {}' > src/main.rs && cargo build --release --locked --features cuda
COPY . .
RUN touch src/main.rs && cargo build --release --locked --features cuda

FROM debian:12.11-slim AS cpu
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /models --create-home pti
COPY --from=build-cpu /build/target/release/pti /usr/local/bin/pti
USER 10001
ENV HF_HOME=/models PTI_HOST=0.0.0.0 PTI_PORT=8000
VOLUME /models
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["sh", "-c", "curl -fsS --noproxy '*' http://127.0.0.1:$PTI_PORT/health"]
# With no shell between, signals reach the server.
ENTRYPOINT ["pti"]
CMD ["serve"]

# This base has cudart, cuBLAS and cuRAND. The container toolkit mounts the driver's libcuda.
FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04 AS cuda
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /models --create-home pti
COPY --from=build-cuda /build/target/release/pti /usr/local/bin/pti
USER 10001
ENV HF_HOME=/models PTI_HOST=0.0.0.0 PTI_PORT=8000 PTI_DEVICE=cuda
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["sh", "-c", "curl -fsS --noproxy '*' http://127.0.0.1:$PTI_PORT/health"]
ENTRYPOINT ["pti"]
CMD ["serve"]

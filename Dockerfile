# The default image holds the engine and the operator. The `cuda` target adds what a GPU pod's engine loads.
#
#   docker build --tag plimsoll:0.1.0 .
#   docker build --tag plimsoll:0.1.0-cuda --target cuda .
#
# `--build-arg PLIMSOLL_CUDA_ARCHITECTURES="sm_89 sm_90"` precompiles the kernels for those cards alone.
# With `docker buildx build --platform linux/amd64,linux/arm64`, each is made for both architectures.
# The runtime image's glibc must be at least as new as the build image's.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim
ARG PIP_IMAGE=python:3.13-slim-bookworm
ARG NVRTC=nvidia-cuda-nvrtc-cu12==12.9.86

# It cross-compiles, since rustc under QEMU takes hours.
FROM --platform=${BUILDPLATFORM} ${BUILD_IMAGE} AS build
ARG TARGETARCH
WORKDIR /src
COPY . .
RUN set -eu; \
    cpu=$(echo "$TARGETARCH" | sed 's/amd64/x86_64/; s/arm64/aarch64/'); \
    if [ "$cpu" != "$(uname -m)" ]; then \
      export CARGO_BUILD_TARGET="$cpu-unknown-linux-gnu"; \
      export "CARGO_TARGET_$(echo "$cpu" | tr a-z A-Z)_UNKNOWN_LINUX_GNU_LINKER=$cpu-linux-gnu-gcc"; \
      apt-get update; \
      apt-get install --yes --no-install-recommends "crossbuild-essential-$TARGETARCH"; \
      rustup target add "$CARGO_BUILD_TARGET"; \
    fi; \
    cargo build --locked --workspace --bins --release; \
    mkdir /built; \
    cp "target/${CARGO_BUILD_TARGET:-}/release/plimsoll" "target/${CARGO_BUILD_TARGET:-}/release/plimsoll-operator" /built

# A build context named `binaries` replaces this stage, and the one above is then skipped.
FROM scratch AS binaries
COPY --from=build /built /

# Of all CUDA, the engine loads only these. The node provides the driver.
FROM ${PIP_IMAGE} AS wheels
ARG NVRTC
RUN python3 -m pip install --no-cache-dir --no-deps --only-binary :all: --target /wheels \
      ${NVRTC} nvidia-cublas-cu12==12.9.1.4 nvidia-nccl-cu12==2.27.7 \
    && mkdir /cuda \
    && cd /wheels \
    && mv nvidia/cuda_nvrtc/lib/libnvrtc.so.12 nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.9 \
      nvidia/cublas/lib/libcublasLt.so.12 nvidia/nccl/lib/libnccl.so.2 /cuda \
    && find nvidia_cublas* -iname license.txt -exec cp {} /cuda/LICENSE.txt \; \
    && find nvidia_nccl* -iname license.txt -exec cp {} /cuda/LICENSE-NCCL.txt \;

# A build context of this name replaces it too.
FROM scratch AS cuda-libraries
COPY --from=wheels /cuda /

# The kernels of the models in tests/models, for every known card. They are the same for any processor.
FROM --platform=${BUILDPLATFORM} ${PIP_IMAGE} AS nvrtc
ARG NVRTC
RUN python3 -m pip install --no-cache-dir --no-deps --only-binary :all: --target /wheels ${NVRTC}

FROM --platform=${BUILDPLATFORM} ${BUILD_IMAGE} AS precompile
ARG PLIMSOLL_CUDA_ARCHITECTURES=""
WORKDIR /src
COPY --from=nvrtc /wheels/nvidia/cuda_nvrtc/lib /nvrtc
COPY . .
RUN LD_LIBRARY_PATH=/nvrtc cargo run --locked --package plimsoll-cuda --example precompile -- /kernels tests/models/* \
    && rm /kernels/*.log

# And one of this name replaces those two.
FROM scratch AS kernels
COPY --from=precompile /kernels /

FROM ${RUNTIME_IMAGE} AS runtime
# Model downloads trust the system's certificates.
RUN if [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then \
      apt-get update \
      && apt-get install --yes --no-install-recommends ca-certificates \
      && rm -rf /var/lib/apt/lists/*; \
    fi \
    && groupadd --gid 65532 plimsoll \
    && useradd --uid 65532 --gid 65532 --key UID_MAX=65532 --create-home --no-log-init --shell /usr/sbin/nologin plimsoll
LABEL org.opencontainers.image.title="Plimsoll" org.opencontainers.image.licenses="Apache-2.0"
# By number, so that the kubelet can check runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/plimsoll"]

# The libraries come before the binaries, so that nodes keep their large layer from one release to the next.
FROM runtime AS cuda
LABEL org.opencontainers.image.licenses="Apache-2.0 AND BSD-3-Clause AND LicenseRef-NVIDIA-Proprietary"
COPY --from=cuda-libraries / /usr/local/cuda/lib64/
COPY --from=kernels / /usr/local/share/plimsoll/kernels/
COPY --from=binaries /plimsoll /usr/local/bin/
ENV PLIMSOLL_PRECOMPILED_KERNELS=/usr/local/share/plimsoll/kernels
# NVIDIA's container toolkit puts the driver on the usual path. GKE mounts it in the second folder.
ENV LD_LIBRARY_PATH=/usr/local/cuda/lib64:/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Drivers before CUDA 12.2 would otherwise load all of cuBLASLt's kernels, which the plan has no room for.
ENV CUDA_MODULE_LOADING=LAZY

FROM runtime AS cpu
COPY --from=binaries /plimsoll /plimsoll-operator /usr/local/bin/

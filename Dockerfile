# This image has not been built: see docs/server.md.

FROM rust:1.95-bookworm AS build
WORKDIR /halfbyte
COPY . .
RUN cargo build --locked --release

# For NCCL alone. The kernels are in the binary, and the driver comes from the host.
FROM python:3.12-slim-bookworm AS nccl
RUN pip install --no-deps --target /nccl nvidia-nccl-cu12==2.27.7

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 halfbyte \
    && install --directory --owner halfbyte /models
COPY --from=nccl /nccl/nvidia/nccl/lib/libnccl.so.2 /usr/local/lib/
RUN ldconfig
COPY --from=build /halfbyte/target/release/halfbyte /usr/local/bin/
ENV HF_HOME=/models NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER halfbyte
EXPOSE 23333
ENTRYPOINT ["halfbyte", "serve", "--host", "0.0.0.0"]

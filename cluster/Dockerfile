# From the root of the checkout: docker build --file cluster/Dockerfile --tag YOUR_IMAGE .
# PyTorch's wheel brings the CUDA libraries, so one image serves the head and the GPU workers.
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler, and KubeRay's health probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ procps wget \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1
# The largest download has a layer of its own, which outlasts changes to the source.
COPY constraints.txt /opt/raytrain/
RUN pip install --constraint /opt/raytrain/constraints.txt torch
COPY . /opt/raytrain/
RUN pip install --constraint /opt/raytrain/constraints.txt "/opt/raytrain[digits]"

# GKE mounts the host's driver at this path. NVIDIA's container runtime reads the capabilities.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray

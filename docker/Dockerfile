# From the repository's root: docker build --file docker/Dockerfile --target cpu --tag evoprune .
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 evoprune && cd /home/evoprune \
    && install --directory --owner evoprune --mode 700 .evoprune .cache
WORKDIR /source
COPY constraints.txt .

FROM base AS cpu
# PyTorch's index of CPU builds. Without it the image works all the same, but holds gigabytes of CUDA.
ARG TORCH_INDEX_URL=""
RUN pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch torchvision
COPY . .
RUN pip install --constraint constraints.txt ".[hf,onnx,parquet,postgres,ray,vision]"
USER 10001
WORKDIR /home/evoprune
ENTRYPOINT ["evoprune"]
CMD ["serve"]

# torch's default build brings the CUDA libraries, and the container runtime brings the driver.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The image has no C compiler, which the kernels that torch builds with Triton would need.
ENV TORCH_DISABLE_NATIVE_JIT=1
# PyTorch's index for another version of CUDA, where the default build does not support the driver or the GPU.
ARG TORCH_INDEX_URL=""
RUN pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch torchvision
RUN python -c "import sys, torch; torch.version.cuda or sys.exit(f'torch {torch.__version__} has no CUDA. Set TORCH_INDEX_URL to an index of CUDA builds, or unset it.')"
COPY . .
RUN pip install --constraint constraints.txt ".[hf,onnx,parquet,postgres,ray,vision]"
USER 10001
WORKDIR /home/evoprune
ENTRYPOINT ["evoprune"]
CMD ["serve"]

# Give this after compose.yaml. It needs the NVIDIA Container Toolkit.
services:
  api:
    build:
      args:
        # TORCH_INDEX_URL names CUDA builds here, which the API does not need.
        TORCH_INDEX_URL: ${API_TORCH_INDEX_URL:-${TORCH_INDEX_URL:-}}

  scheduler:
    build:
      target: cuda
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

# Give this after compose.yaml. It needs the NVIDIA Container Toolkit.
services:
  scheduler:
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

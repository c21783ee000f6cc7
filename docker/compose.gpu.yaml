# Adds a worker that holds all of the machine's NVIDIA GPUs. The CPU workers then generate its tables.
services:
  ray-gpu-worker:
    extends: {file: compose.yaml, service: ray-worker}
    build:
      args:
        DEVICE: cuda
        TORCH_INDEX_URL: ${CUDA_TORCH_INDEX_URL:-}
    command:
      - docker/scripts/start-ray.sh
      - worker
      - --num-cpus=${GPU_WORKER_CPUS:-4}
      - --object-store-memory=1073741824
    # NCCL passes gradients between GPUs through shared memory.
    shm_size: 8gb
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

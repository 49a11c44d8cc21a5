# Calibrant on one machine: docker compose up --build, with --profile gpu or --profile v100 for a GPU worker.
name: calibrant

x-settings: &settings
  CALIBRANT_REDIS_URL: redis://redis:6379/0
  CALIBRANT_STORE_URL: /store
  CALIBRANT_DEFAULT_RUNTIME: ${CALIBRANT_DEFAULT_RUNTIME:-tensorrt-rtx}

x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 1m
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *settings
  volumes: ["store:/store"]
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    test: [CMD, calibrant, worker, --check]
    start_period: 2m

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  # Only the other services can reach it.
  redis:
    image: redis:8.2-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    restart: unless-stopped
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      retries: 60

  api:
    <<: *service
    image: calibrant-api:0.1.0
    build: {context: ., target: api}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["store:/store", "${CALIBRANT_TOKENS_FILE:-/dev/null}:/tokens.yaml:ro"]
    environment:
      <<: *settings
      CALIBRANT_TOKENS_FILE: /tokens.yaml
      CALIBRANT_TOKEN: ${CALIBRANT_TOKEN:?set CALIBRANT_TOKEN to a long random text, for the server and its clients}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
      start_period: 1m

  cpu:
    <<: *service
    image: calibrant-cpu:0.1.0
    build: {context: ., target: cpu}
    environment:
      <<: *settings
      CALIBRANT_QUEUES: ${CALIBRANT_CPU_QUEUES:-control,calibrate,build}

  gpu:
    <<: *service
    profiles: [gpu]
    image: calibrant-gpu:0.1.0
    build: {context: ., target: gpu}
    deploy: *gpu

  v100:
    <<: *service
    profiles: [v100]
    image: calibrant-v100:0.1.0
    build: {context: ., target: v100}
    deploy: *gpu

volumes:
  redis:
  store:

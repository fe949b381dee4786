# BUNDLE=/path/to/bundle docker compose -f docker/compose.yaml up tensorrt    (or: up cpu)
name: s1rt

x-server: &server
  command: ${SERVE_OPTIONS:-}  # without a key, the server starts only with --no-auth here
  ports:
    - "${ADDRESS:-127.0.0.1}:${PORT:-8000}:8000"
  environment:
    - S1RT_API_KEY
    - S1RT_API_KEYS
    - S1RT_THREADS
    - TMPDIR=/cache  # for the model's private copy of its embeddings, since /tmp is memory
    - VELA2_API_KEY
    - VELA2_MODEL_NAME
    - VELA2_NOUL_CALIBRATION
  volumes:
    - type: bind
      source: ${BUNDLE:-../build/demo/vela}
      target: /bundle
      read_only: true
      bind:
        create_host_path: false
    - cache:/cache
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 60s

services:
  tensorrt:
    <<: *server
    profiles: [tensorrt]
    build: { context: .., dockerfile: docker/Dockerfile, target: tensorrt }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: .., dockerfile: docker/Dockerfile, target: cpu }

  builder:
    profiles: [builder]
    build: { context: .., dockerfile: docker/Dockerfile, target: builder }
    environment:
      - HF_TOKEN
    volumes:
      - ${WORK:-..}:/work
      - builder-cache:/cache

volumes:
  cache:
  builder-cache:

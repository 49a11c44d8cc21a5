image:
  # Where you pushed the Dockerfile's targets, such as registry.example.com/ml. An image below is a
  # name under it, unless it holds a "/" or a ":" and so is a whole reference.
  registry: ""
  tag: ""  # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
  pullSecrets: []

# For a job that names no runtime: tensorrt or tensorrt-rtx.
defaultRuntime: tensorrt

# More CALIBRANT_* variables for every pod, such as CALIBRANT_ALLOWED_SOURCES. No secrets here.
settings: {}

auth:
  # A Secret with the key `token` and, if you like, `submit-tokens`, `read-tokens` and `webhook-secret`.
  existingSecret: ""
  token: ""  # May submit. Generated, and kept across upgrades, if empty.
  submitTokens: []
  readTokens: []
  webhookSecret: ""
  # Named tokens, which alone can promote. Each is {name, token, scopes, names}, as in docs/api.md.
  tokens: []
  existingTokensSecret: ""  # In their place, a Secret with that file under the key `tokens.yaml`.

store:
  url: ""  # s3://bucket/prefix. If empty, the store is a folder on `volume`.
  endpoint: ""  # For MinIO and other S3 servers.
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. If empty, the service account's identity.
  existingSecret: ""
  volume:  # Every pod mounts it, so it must be ReadWriteMany.
    existingClaim: ""
    storageClass: ""
    size: 100Gi

serviceAccount:
  create: true
  name: ""
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

redis:
  existingSecret: ""  # A Secret with the key `redis-password`.
  password: ""  # For the bundled Redis, generated and kept across upgrades if empty.
  port: 6379
  external:  # With a host, no Redis is installed.
    host: ""  # With `sentinels`, the name that they know the primary by.
    sentinels: []  # Each is host:port.
    sentinelPasswordKey: ""  # The key of their password in Redis's Secret; `redis-password` if it is the same.
    username: ""
    database: 0
    tls: false
    caSecret: ""  # A Secret with the key `ca.crt`, where Redis's certificate is from a private authority.
  image: redis:8.2-alpine
  storageClass: ""
  size: 8Gi
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

api:
  image: calibrant-api
  replicas: 2
  port: 8000
  serviceType: ClusterIP
  scratchSize: 70Gi  # Uploads pass through it.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

cpuWorkers:
  image: calibrant-cpu
  replicas: 2
  maxReplicas: 10  # With KEDA, which then ignores `replicas`.
  minReplicas: 0
  # If empty: control, build.tensorrt-rtx and, unless a GPU pool takes it, calibrate.
  queues: []
  tensorrtVersion: "1.7.1.116"  # Of TensorRT-RTX in the image, so that KEDA sees builds pinned to it.
  scratchSize: 50Gi
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 16Gi}
  env:
    CALIBRANT_CHILD_MEMORY_LIMIT: 15GiB  # Under the pod's, so that only the task dies.
  nodeSelector: {}
  tolerations: []

# A pool needs a name and a compute capability. It may set anything in `gpuPoolDefaults`.
gpuPools:
  - name: v100
    computeCapability: "7.0"
    image: calibrant-v100
    tensorrtVersion: "10.4.0"
    queues: [build.tensorrt.sm70]
  - name: t4
    computeCapability: "7.5"
    image: calibrant-gpu
    queues: [calibrate, build.tensorrt.sm75]
  - name: rtx30
    computeCapability: "8.6"
    image: calibrant-gpu
    queues: [calibrate, build.tensorrt.sm86]

gpuPoolDefaults:
  image: calibrant-gpu
  replicas: 1
  maxReplicas: 4
  minReplicas: 0
  queues: []  # If empty: calibrate, and classic builds for the pool's GPU.
  tensorrtVersion: "11.4.0.106"
  runtimeClassName: ""
  scratchSize: 50Gi
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 16Gi, nvidia.com/gpu: 1}
  env:
    CALIBRANT_CHILD_MEMORY_LIMIT: 15GiB
  nodeSelector: {}  # Added to the two labels for the compute capability.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

keda:
  enabled: false
  tasksPerWorker: 1  # Queued plus running.
  cooldownSeconds: 300
  namespace: keda  # Let through to Redis by the network policy.

ingress:
  enabled: false
  className: ""
  annotations: {}
  host: calibrant.example.com
  tlsSecret: ""

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

networkPolicy:
  enabled: false
  apiFrom: []  # NetworkPolicy peers that may reach the API; anyone if empty.

retention:
  enabled: false
  schedule: "17 3 * * *"
  jobsDays: 90
  uploadsDays: 30
  statisticsDays: 30

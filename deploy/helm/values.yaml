# Supply the three images, the volume claim with the model, and the secret.
# See docs/internals/deployment.md#kubernetes.

image: registry.example.com/kvkeep:0.1.0 # Your own, with kvkeep as its entry point.
imagePullSecrets: []
replicas: 3
model: /models/model.gguf
modelsClaim: models # Mounted at /models.
kvCacheMemory: 4GiB
blockSize: 16
extraArgs: [--admission-watermark=0.88, --max-queue-time=1m] # Of `kvkeep serve`.
resources:
  limits: {cpu: "8", memory: 16Gi} # The thread count follows the CPU limit.
nodeSelector: {}
tolerations: []

secret: kvkeep # With `api-key`, `cache-key` and `valkey-password`, which is letters and digits.
tenantsSecret: "" # With `tenants.json`. It needs `router.allowFrom`.
# With `tls.crt`, `tls.key` and `ca.crt`, as cert-manager makes it, for the replicas and Valkey.
# The certificate must name RELEASE-valkey, and RELEASE-0, RELEASE-1 and so on.
tlsSecret: ""

# The record of erasures, which all replicas share. The class must allow ReadWriteMany, and user
# 1000 must be able to write to the volume.
state:
  storageClass: ""
  existingClaim: ""

valkey:
  image: registry.example.com/valkey:9.1 # Any with sh, and valkey-server 9.1 or later.
  maxMemory: 8gb
  resources:
    limits: {memory: 10Gi}

router:
  image: registry.example.com/vllm-router:0.1.17 # Any whose python3 has vllm-router==0.1.17.
  replicas: 1
  extraArgs: []
  resources:
    limits: {cpu: "2", memory: 2Gi}
  allowFrom: [] # Peers, as in a NetworkPolicy. With none, any pod may call the router.

# Passes only /v1 to the router, which has no TLS of its own.
ingress:
  host: "" # There is no Ingress without one.
  className: ""
  tlsSecret: ""
  annotations: {}

podMonitor:
  enabled: false # Needs the Prometheus Operator.

# Needs KEDA and the PodMonitor. It takes the place of `replicas`.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  prometheus: http://prometheus-operated.monitoring.svc:9090

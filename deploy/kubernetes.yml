# An example, for a cluster with KEDA and the Prometheus Operator. Supply the image, the volume claim
# `models`, the secret `kvkeep`, a storage class that several pods can write to, and the address of
# your Prometheus. See docs/internals/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvkeep
spec:
  # No `replicas`: the autoscaler owns it.
  selector:
    matchLabels: {app: kvkeep}
  template:
    metadata:
      labels: {app: kvkeep}
    spec:
      # On SIGTERM the server finishes every request that it has accepted.
      terminationGracePeriodSeconds: 300
      securityContext: {fsGroup: 1000} # So that an image's own user can write to the state volume.
      containers:
        - name: kvkeep
          image: registry.example.com/kvkeep:0.1.0 # Your own, with kvkeep as its entry point.
          args:
            - serve
            - /models/model.gguf
            - --host=0.0.0.0
            - --port=8000
            - --kv-cache-memory=4GiB
            - --admission-watermark=0.88
            - --max-queue-time=1m
            - --cache-key-file=/etc/kvkeep/cache-key
          env:
            - name: KVKEEP_API_KEY
              valueFrom:
                secretKeyRef: {name: kvkeep, key: api-key}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: kvkeep, key: valkey-password}
            # Pods share blocks through Valkey, and an erasure on one reaches all.
            - {name: KVKEEP_REMOTE_CACHE, value: "redis://:$(VALKEY_PASSWORD)@kvkeep-valkey:6379"}
            - {name: XDG_STATE_HOME, value: /var/lib/state}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "8", memory: 16Gi} # The thread count follows the CPU limit.
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache-key, mountPath: /etc/kvkeep, readOnly: true}
            - {name: state, mountPath: /var/lib/state}
          # The port accepts nobody until the model is loaded. This allows ten minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # /health fails when the engine is stuck, and not when it is only busy.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Keeps listening while the Service stops sending it new connections.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: cache-key
          secret:
            secretName: kvkeep
            items: [{key: cache-key, path: cache-key}]
        - name: state
          persistentVolumeClaim: {claimName: kvkeep-state}
---
# The record of erasures. It outlives the pods, and they all read it, so an erasure holds even if its
# pod goes while Valkey is away, or if Valkey is restored from a backup.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvkeep-state
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
# It saves nothing. After its restart the pods put their secrets back, and it fills again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvkeep-valkey
spec:
  serviceName: kvkeep-valkey
  replicas: 1
  selector:
    matchLabels: {app: kvkeep-valkey}
  template:
    metadata:
      labels: {app: kvkeep-valkey}
    spec:
      containers:
        - name: valkey
          image: registry.example.com/valkey:9.1 # Any with valkey-server.
          command: [valkey-server]
          args: [--save, "", --maxmemory, 8gb, --maxmemory-policy, volatile-lru,
                 --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: kvkeep, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          resources:
            limits: {memory: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvkeep-valkey
spec:
  selector: {app: kvkeep-valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: v1
kind: Service
metadata:
  name: kvkeep
spec:
  selector: {app: kvkeep}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvkeep
spec:
  selector:
    matchLabels: {app: kvkeep}
  jobLabel: app # Gives job="kvkeep".
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 10s}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: kvkeep
spec:
  scaleTargetRef: {name: kvkeep}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod that goes takes its pool with it.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  # Each query is a sum over pods, and each threshold a target for one pod. The larger demand wins.
  triggers:
    # With Kubernetes's tolerance of a tenth, a pod is added above 77% held: before the watermark.
    - type: prometheus
      name: kv-memory
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(vllm:kv_cache_usage_perc{job="kvkeep"}[1m]))
        threshold: "0.7"
        ignoreNullValues: "false" # No data is an error, not a reason to scale in.
    # Compute can run out before memory does.
    - type: prometheus
      name: waiting
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(kvkeep_requests_waiting{job="kvkeep",class="interactive"}[1m]))
        threshold: "1"
        ignoreNullValues: "false"

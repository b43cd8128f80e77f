{{- $name := .Release.Name }}
{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: { {{- include "kvkeep.labels" (list . "kvkeep") -}} }
  jobLabel: app.kubernetes.io/name # Gives job="kvkeep".
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 10s
      {{- with .Values.tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ $name }}-0 # All replicas have one certificate.
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
      {{- end }}
{{- end }}
{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not $.Values.podMonitor.enabled }}
{{- fail "autoscaling needs podMonitor.enabled, for the metrics that it follows" }}
{{- end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is over autoscaling.maxReplicas" }}
{{- end }}
{{- $pods := printf `job="kvkeep",namespace="%s",pod=~"%s-[0-9]+"` $.Release.Namespace $name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
spec:
  scaleTargetRef: {kind: StatefulSet, name: {{ $name }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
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
        serverAddress: {{ quote .prometheus }}
        query: sum(avg_over_time(vllm:kv_cache_usage_perc{ {{- $pods -}} }[1m]))
        threshold: "0.7"
        ignoreNullValues: "false" # No data is an error, not a reason to scale in.
    # Compute can run out before memory does.
    - type: prometheus
      name: waiting
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .prometheus }}
        query: sum(avg_over_time(kvkeep_requests_waiting{class="interactive",{{ $pods }}}[1m]))
        threshold: "1"
        ignoreNullValues: "false"
{{- end }}
{{- end }}

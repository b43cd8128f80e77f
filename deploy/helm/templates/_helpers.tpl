{{/* The labels of a part's pods. Takes the chart's context and the part's name. */}}
{{- define "kvkeep.labels" -}}
app.kubernetes.io/name: {{ index . 1 }}, app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{/* How many replicas there can be. */}}
{{- define "kvkeep.places" -}}
{{ ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled }}
{{- end }}

{{- define "kvkeep.scheme" -}}
{{ if .Values.tlsSecret }}https{{ else }}http{{ end }}
{{- end }}

{{/* What the pods of every part have. */}}
{{- define "kvkeep.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false # Or a Service would set variables that begin with KVKEEP_.
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kvkeep.containerSecurity" -}}
{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{/* A variable's source. Takes the chart's context and a key of the secret. */}}
{{- define "kvkeep.fromSecret" -}}
{secretKeyRef: {name: {{ (first .).Values.secret | quote }}, key: {{ index . 1 }}}}
{{- end }}

{{- $name := .Release.Name }}
{{- $replicas := include "kvkeep.labels" (list . "kvkeep") }}
{{- $router := include "kvkeep.labels" (list . "kvkeep-router") }}
{{- if and .Values.tenantsSecret (not .Values.router.allowFrom) }}
{{- fail "tenantsSecret needs router.allowFrom, naming only your ingress controller: with tenants, whoever reaches the router can add a replica of their own to it" }}
{{- end }}
# Events hold prompts and ask for no key, so only the router may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: { {{- $replicas -}} }
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - ports: [{port: 5557}, {port: 5558}]
      from:
        - podSelector:
            matchLabels: { {{- $router -}} }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-valkey
spec:
  podSelector:
    matchLabels: { {{- include "kvkeep.labels" (list . "kvkeep-valkey") -}} }
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: { {{- $replicas -}} }
{{- with .Values.router.allowFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-router
spec:
  podSelector:
    matchLabels: { {{- $router -}} }
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from: {{ toJson . }}
{{- end }}

{{- $name := .Release.Name }}
{{- $labels := include "kvkeep.labels" (list . "kvkeep-router") }}
{{- $scheme := include "kvkeep.scheme" . }}
{{- $places := until (include "kvkeep.places" . | int) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
spec:
  replicas: {{ .Values.router.replicas }}
  selector:
    matchLabels: { {{- $labels -}} }
  template:
    metadata:
      labels: { {{- $labels -}} }
    spec:
      {{- include "kvkeep.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 300
      shareProcessNamespace: true # As process 1 it would ignore SIGTERM while it waits for a replica.
      containers:
        - name: router
          image: {{ .Values.router.image | quote }}
          command:
            - python3
            - -c
            - |
              {{- .Files.Get "files/router.py" | trim | nindent 14 }}
          # It is told of every replica that there can be, and uses those that are healthy.
          args:
            - --worker-urls
            {{- range $places }}
            - {{ $scheme }}://{{ $name }}-{{ . }}:8000
            {{- end }}
            {{- range $places }}
            - --kv-event-source={{ $scheme }}://{{ $name }}-{{ . }}:8000=tcp://{{ $name }}-{{ . }}:5557
            - --kv-event-replay-source={{ $scheme }}://{{ $name }}-{{ . }}:8000=tcp://{{ $name }}-{{ . }}:5558
            {{- end }}
            - --kv-event-model={{ $name }}
            - --kv-event-block-size={{ .Values.blockSize }}
            - --host=0.0.0.0
            - --port=8000
            {{- range .Values.router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: PYTHONUNBUFFERED, value: "1"}
            {{- if not .Values.tenantsSecret }}
            - name: KVKEEP_API_KEY
              valueFrom: {{ include "kvkeep.fromSecret" (list . "api-key") }}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: SSL_CERT_FILE, value: /etc/kvkeep/tls/ca.crt}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          resources: {{ toJson .Values.router.resources }}
          securityContext: {{ include "kvkeep.containerSecurity" . }}
          # It listens once a replica is healthy. Its own probes' routes would need the key.
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
          # Keeps listening while the Service stops sending it new connections.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- with .Values.tlsSecret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/kvkeep/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: { {{- $labels -}} }
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- with .Values.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ required "ingress.host needs ingress.tlsSecret, since callers send keys" .tlsSecret | quote }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
{{- end }}
{{- end }}

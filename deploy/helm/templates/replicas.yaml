{{- $name := .Release.Name }}
{{- $labels := include "kvkeep.labels" (list . "kvkeep") }}
{{- $health := printf "{path: /health, port: http, scheme: %s}" (include "kvkeep.scheme" . | upper) }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" $name) }}
{{- fail "The release's name must begin with a letter, and have at most 40 letters, digits and hyphens" }}
{{- end }}
{{- range .Values.extraArgs }}
{{- if regexMatch "^--(block-size|tenants|api-key|host|port|ssl-[a-z-]+|kv-events-config)(=|$)" . }}
{{- fail (printf "%s cannot be in extraArgs, since the router must know of it: see values.yaml" (splitList "=" . | first)) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-replicas
  podManagementPolicy: Parallel
  minReadySeconds: 5 # The router has taken one back before an update stops the next.
  selector:
    matchLabels: { {{- $labels -}} }
  template:
    metadata:
      labels: { {{- $labels -}} }
    spec:
      {{- include "kvkeep.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      # On SIGTERM the server finishes every request that it has accepted.
      terminationGracePeriodSeconds: 300
      containers:
        - name: kvkeep
          image: {{ .Values.image | quote }}
          args:
            - serve
            - {{ .Values.model | quote }}
            - --host=0.0.0.0
            - --port=8000
            - {{ printf "--kv-cache-memory=%s" .Values.kvCacheMemory | quote }}
            - --block-size={{ .Values.blockSize }}
            - --cache-key-file=/etc/kvkeep/keys/cache-key
            - '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}'
            {{- if .Values.tenantsSecret }}
            - --tenants=/etc/kvkeep/tenants/tenants.json
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --ssl-certfile=/etc/kvkeep/tls/tls.crt
            - --ssl-keyfile=/etc/kvkeep/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: KVKEEP_API_KEY
              valueFrom: {{ include "kvkeep.fromSecret" (list . "api-key") }}
            - name: VALKEY_PASSWORD
              valueFrom: {{ include "kvkeep.fromSecret" (list . "valkey-password") }}
            # Pods share blocks through Valkey, and an erasure on one reaches all.
            - name: KVKEEP_REMOTE_CACHE
              {{- if .Values.tlsSecret }}
              value: rediss://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379?ssl_ca_certs=/etc/kvkeep/tls/ca.crt
              {{- else }}
              value: redis://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379
              {{- end }}
            - {name: XDG_STATE_HOME, value: /var/lib/state}
            - {name: HOME, value: /var/lib/home}
          ports:
            - {name: http, containerPort: 8000}
            - {name: events, containerPort: 5557}
            - {name: replay, containerPort: 5558}
          resources: {{ toJson .Values.resources }}
          securityContext: {{ include "kvkeep.containerSecurity" . }}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache-key, mountPath: /etc/kvkeep/keys, readOnly: true}
            - {name: state, mountPath: /var/lib/state}
            - {name: home, mountPath: /var/lib/home}
            {{- if .Values.tenantsSecret }}
            - {name: tenants, mountPath: /etc/kvkeep/tenants, readOnly: true}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/kvkeep/tls, readOnly: true}
            {{- end }}
          # /health gives 503 until the model is loaded. This allows ten minutes.
          startupProbe:
            httpGet: {{ $health }}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {{ $health }}
            periodSeconds: 5
            timeoutSeconds: 3
          # /health fails when the engine is stuck, and not when it is only busy.
          livenessProbe:
            httpGet: {{ $health }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: {{ .Values.modelsClaim | quote }}, readOnly: true}
        - name: cache-key
          secret:
            secretName: {{ .Values.secret | quote }}
            items: [{key: cache-key, path: cache-key}]
        - name: state
          persistentVolumeClaim:
            claimName: {{ .Values.state.existingClaim | default (printf "%s-state" $name) | quote }}
        - {name: home, emptyDir: {}}
        {{- with .Values.tenantsSecret }}
        - {name: tenants, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
spec:
  clusterIP: None
  selector: { {{- $labels -}} }
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- range until (include "kvkeep.places" . | int) }}
---
# An address that outlasts its pod, and refuses connections at once while there is none.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ . }}
spec:
  selector: { {{- $labels }}, statefulset.kubernetes.io/pod-name: {{ $name }}-{{ . -}} }
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: events, port: 5557, targetPort: events}
    - {name: replay, port: 5558, targetPort: replay}
{{- end }}
{{- if not .Values.state.existingClaim }}
---
# The record of erasures. It outlives the pods, and they all read it, so an erasure holds even if its
# pod goes while Valkey is away, or if Valkey is restored from a backup.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-state
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.state.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: 1Gi}
{{- end }}

{{- $name := printf "%s-valkey" .Release.Name }}
{{- $labels := include "kvkeep.labels" (list . "kvkeep-valkey") }}
# It saves nothing. After its restart the replicas put their secrets back, and it fills again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: { {{- $labels -}} }
  template:
    metadata:
      labels: { {{- $labels -}} }
    spec:
      {{- include "kvkeep.pod" . | nindent 6 }}
      containers:
        - name: valkey
          image: {{ .Values.valkey.image | quote }}
          # The password goes in by standard input, where `ps` cannot see it.
          command:
            - sh
            - -c
            - |
              case $VALKEY_PASSWORD in "" | *[!A-Za-z0-9._~-]*)
                echo "valkey-password must be letters, digits and ._~- since it goes into a URL" >&2
                exit 1
              esac
              exec valkey-server - "$@" <<END
              requirepass "$VALKEY_PASSWORD"
              END
            - valkey
          args:
            - --save
            - ""
            - --maxmemory
            - {{ .Values.valkey.maxMemory | quote }}
            - --maxmemory-policy
            - volatile-lru
            {{- if .Values.tlsSecret }}
            - --port
            - "0"
            - --tls-port
            - "6379"
            - --tls-cert-file
            - /etc/kvkeep/tls/tls.crt
            - --tls-key-file
            - /etc/kvkeep/tls/tls.key
            - --tls-auto-reload-interval # Seconds. Replicas also take up a renewed certificate.
            - "60"
            - --tls-auth-clients
            - "no"
            {{- else }}
            - --port
            - "6379"
            {{- end }}
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {{ include "kvkeep.fromSecret" (list . "valkey-password") }}
          ports:
            - {name: valkey, containerPort: 6379}
          resources: {{ toJson .Values.valkey.resources }}
          securityContext: {{ include "kvkeep.containerSecurity" . }}
          {{- with .Values.tlsSecret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/kvkeep/tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: {{ quote . }}}}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: { {{- $labels -}} }
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}

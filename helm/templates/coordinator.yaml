{{- $it := list . "coordinator" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shoal.metadata" $it | nindent 2 }}
spec:
  replicas: {{ int .Values.coordinator.replicas }}
  {{- include "shoal.member.deployment" $it | nindent 2 }}
      containers:
        - name: coordinator
          args:
            - coordinator
            {{- include "shoal.member.args" . | nindent 12 }}
            - --listen={{ include "shoal.listenHost" . }}:7443
            - --advertise-address=$(POD_IP)
            {{- if not (or .Values.shadow (include "shoal.operator" .)) }}
            - --standby
            {{- end }}
            {{- with .Values.coordinator }}
            - --fence={{ .fence }}
            - --shard-by={{ .shardBy }}
            {{- with int .splitAbove }}
            - --split-above={{ . }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: grpc, containerPort: 7443}
          {{- include "shoal.member.container" $it | nindent 10 }}

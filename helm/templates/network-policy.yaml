{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shoal.metadata" (list $ "ingress") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shoal.fleetSelector" $ | nindent 6 }}
  # Egress is left open, as no portable selector names the API server.
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7443}]
      from:
        - podSelector:
            matchLabels:
              {{- include "shoal.fleetSelector" $ | nindent 14 }}
        {{- with .adminFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    - ports: [{port: 8080}]
      {{- with .metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}

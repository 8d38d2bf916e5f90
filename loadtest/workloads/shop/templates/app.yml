apiVersion: apps/v1
kind: Deployment
metadata:
  name: web-{{ .Replica }}
spec:
  replicas: {{ .pods }}
  selector:
    matchLabels: {app: web-{{ .Replica }}}
  template:
    metadata:
      labels: {app: web-{{ .Replica }}}
    spec:
      containers:
        - name: web
          image: {{ .image | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: web-{{ .Replica }}
spec:
  selector: {app: web-{{ .Replica }}}
  ports:
    - port: {{ add 8000 .Iteration }}

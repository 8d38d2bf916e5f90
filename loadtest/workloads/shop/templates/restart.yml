spec:
  template:
    metadata:
      annotations:
        example.com/restart: "{{ .JobName }}-{{ .Iteration }}"

{{- /* One more worker, as worker.yaml makes them, with another image and a small share. */ -}}
{{- with .Values.canary }}
{{- if .image }}
{{- if not (or (int .percent) .namespaces) }}{{ fail "a canary needs canary.percent or canary.namespaces" }}{{ end }}
{{- $it := list $ "canary" }}
{{- $canary := include (print $.Template.BasePath "/worker.yaml") $ | fromYaml }}
{{- $selector := include "shoal.selector" $it | fromYaml }}
{{- $_ := set $canary "metadata" (include "shoal.metadata" $it | fromYaml) }}
{{- $_ := set $canary.spec "replicas" 1 }}
{{- $_ := set $canary.spec.selector "matchLabels" $selector }}
{{- $_ := mergeOverwrite $canary.spec.template.metadata.labels $selector }}
{{- $container := first $canary.spec.template.spec.containers }}
{{- $args := concat $container.args (.extraArgs | default list) }}
{{- with int .percent }}{{ $args = append $args (printf "--canary-percent=%d" .) }}{{ end }}
{{- with .namespaces }}{{ $args = append $args (print "--canary-namespaces=" (join "," .)) }}{{ end }}
{{- $_ := set (set $container "image" .image) "args" $args }}
{{- toYaml $canary }}
{{- end }}
{{- end }}

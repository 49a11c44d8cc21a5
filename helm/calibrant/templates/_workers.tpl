{{/* The CPU workers and each GPU pool, with defaults filled in, as a JSON object by component. */}}
{{- define "calibrant.pools" -}}
{{- $pools := dict -}}
{{- $gpuCalibrates := false -}}
{{- range .Values.gpuPools -}}
  {{- $pool := mergeOverwrite (deepCopy $.Values.gpuPoolDefaults) (deepCopy .) -}}
  {{- $capability := splitList "." (printf "%.1f" (float64 $pool.computeCapability)) -}}
  {{- $_ := set $pool "component" (printf "gpu-%s" $pool.name) -}}
  {{- $_ = set $pool "queues" ($pool.queues | default (list "calibrate" (printf "build.tensorrt.sm%s" (join "" $capability)))) -}}
  {{- $_ = set $pool "device" (ternary "cuda" "cpu" (has "calibrate" $pool.queues)) -}}
  {{- $_ = set $pool.nodeSelector "nvidia.com/gpu.compute.major" (first $capability) -}}
  {{- $_ = set $pool.nodeSelector "nvidia.com/gpu.compute.minor" (last $capability) -}}
  {{- range $pool.queues -}}
    {{- if and (hasPrefix "build.tensorrt.sm" .) (ne (index (splitList "." .) 2) (printf "sm%s" (join "" $capability))) -}}
      {{- fail (printf "gpuPools: %s has compute capability %v, so it cannot serve %s" $pool.name $pool.computeCapability .) -}}
    {{- end -}}
  {{- end -}}
  {{- if hasKey $pools $pool.component -}}
    {{- fail (printf "gpuPools: two pools are named %s" $pool.name) -}}
  {{- end -}}
  {{- $_ = set $pools $pool.component $pool -}}
  {{- $runs := ternary $pool.maxReplicas $pool.replicas $.Values.keda.enabled -}}
  {{- $gpuCalibrates = or $gpuCalibrates (and (has "calibrate" $pool.queues) (gt (int $runs) 0)) -}}
{{- end -}}
{{- $cpu := merge (dict "component" "cpu" "device" "cpu") (deepCopy .Values.cpuWorkers) -}}
{{- $queues := concat (list "control" "build.tensorrt-rtx") (ternary (list) (list "calibrate") $gpuCalibrates) -}}
{{- $_ := set $cpu "queues" ($cpu.queues | default $queues) -}}
{{- $_ = set $pools "cpu" $cpu -}}
{{- toJson $pools -}}
{{- end }}

{{/* A pool's queues and, for builds, those pinned to each part of its TensorRT version, as a JSON list. */}}
{{- define "calibrant.watchedQueues" -}}
{{- $watched := list -}}
{{- range $queue := .queues -}}
  {{- $watched = append $watched $queue -}}
  {{- if regexMatch "^build\\.(tensorrt-rtx|tensorrt\\.sm\\d+)$" $queue -}}
    {{- range splitList "." $.tensorrtVersion -}}
      {{- $watched = append $watched (printf "%s.%s" (last $watched) .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $watched -}}
{{- end }}

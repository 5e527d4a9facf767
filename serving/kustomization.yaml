# `kubectl apply -k serving` deploys kubernetes/serving.yaml with this folder's config files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/serving.yaml
configMapGenerator:
  - name: translator
    files: [models.config, batching.config, monitoring.config]
generatorOptions:
  disableNameSuffixHash: true  # so that running pods get a changed models.config, with no restart

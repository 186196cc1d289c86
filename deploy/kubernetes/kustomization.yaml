apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - vllm.yaml
images:
  # Set newName to where you pushed the image built from the Dockerfile beside this file.
  - name: vllm-with-probe
    newName: vllm-with-probe
    newTag: latest

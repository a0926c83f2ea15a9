"""The adapters of the environments in `popjax_envs`."""

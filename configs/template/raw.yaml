# @package _global_
# The prompt as plain text to continue. verl always applies a template, so this one adds nothing.
actor_rollout_ref:
  model:
    custom_chat_template: "{% for message in messages %}{{ message.content }}{% endfor %}"

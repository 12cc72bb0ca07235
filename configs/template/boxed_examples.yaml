# @package _global_
# ChatML, with two answered puzzles before a question that asks for a box. Without them SmolLM2-135M never writes one.
# The generator makes neither puzzle, so neither can be in a test set.
actor_rollout_ref:
  model:
    custom_chat_template: |-
      {% if 'boxed' in messages[-1].content %}{% raw %}<|im_start|>user
      A very special island is inhabited only by knights and knaves. Knights always tell the truth, and knaves always lie. You meet 3 inhabitants: Ann, Bob, and Cyril. Ann said, "All three of us are knaves". Bob said, "Exactly one of us is a knight". Cyril said, "Bob is a knave". So who is a knight and who is a knave? (Format your answer like: "Ann is a knight/knave, Bob is a knight/knave, and Cyril is a knight/knave")
      Please reason step by step, and put your final answer within \boxed{{}}.<|im_end|>
      <|im_start|>assistant
      \boxed{Ann is a knave, Bob is a knight, and Cyril is a knave}<|im_end|>
      <|im_start|>user
      A very special island is inhabited only by saints and sinners. Saints always tell the truth, and sinners always lie. You meet 4 inhabitants: Tom, Eva, Max, and Kim. Tom said, "At least one of us is a sinner". Eva said, "Tom is a sinner". Max said, "Tom is a saint". Kim said, "Eva and Max are of different kinds". So who is a saint and who is a sinner? (Format your answer like: "Tom is a saint/sinner, Eva is a saint/sinner, Max is a saint/sinner, and Kim is a saint/sinner")
      Please reason step by step, and put your final answer within \boxed{{}}.<|im_end|>
      <|im_start|>assistant
      \boxed{Tom is a saint, Eva is a sinner, Max is a saint, and Kim is a saint}<|im_end|>
      {% endraw %}{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
      {{ message.content }}<|im_end|>
      {% endfor %}<|im_start|>assistant{{ '\n' }}

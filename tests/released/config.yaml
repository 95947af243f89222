context-length: 256
max_total_tokens: 4Ki
cpu-threads: 2
log-requests: true
disable-radix-cache: false
allowed-origins: [https://chat.example.com]
default-chat-template-kwargs:
  enable_thinking: false

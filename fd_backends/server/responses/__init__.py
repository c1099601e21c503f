"""`/v1/responses`, without stored state: each request becomes a chat, and its reply a response."""

"""The black-box checks, for any server with OpenAI's API: `fd-backends conform --url`."""

"""Several engines on Ray, which schedules, routes and retries. Nothing else imports Ray."""

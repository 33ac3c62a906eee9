"""Every decision of the master. Each is made under one lock in the database, and answered once it is durable."""

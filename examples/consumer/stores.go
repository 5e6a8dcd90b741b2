package main

// These are the stores that DEDUP_URL can name. Package backend/all would add SQLite, which is slow to compile.
import (
	_ "github.com/dedup/dedup/backend/etcd"
	_ "github.com/dedup/dedup/backend/memory"
	_ "github.com/dedup/dedup/backend/mysql"
	_ "github.com/dedup/dedup/backend/postgres"
	_ "github.com/dedup/dedup/backend/redis"
	_ "github.com/dedup/dedup/backend/zk"
)

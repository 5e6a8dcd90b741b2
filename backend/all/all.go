// Package all registers every store of this module, so that a URL alone chooses one:
//
//	import _ "github.com/dedup/dedup/backend/all"
//
// Import a single store's package instead to keep the other clients out of a binary.
// SQLite alone adds about 10 MB, and half a minute of CPU time to the first build.
package all

import (
	// Each registers its URL schemes.
	_ "github.com/dedup/dedup/backend/etcd"
	_ "github.com/dedup/dedup/backend/memory"
	_ "github.com/dedup/dedup/backend/mysql"
	_ "github.com/dedup/dedup/backend/postgres"
	_ "github.com/dedup/dedup/backend/redis"
	_ "github.com/dedup/dedup/backend/sqlite"
	_ "github.com/dedup/dedup/backend/zk"
)

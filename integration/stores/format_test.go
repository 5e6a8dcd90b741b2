package stores_test

import (
	"context"
	"database/sql"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"path/filepath"
	"strings"
	"testing"
	"time"

	gozk "github.com/go-zookeeper/zk"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/ncruces/go-sqlite3"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/etcd"
	"github.com/dedup/dedup/backend/mysql"
	"github.com/dedup/dedup/backend/postgres"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/backend/zk"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/golden"
	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) { storetest.Main(m) }

var must, errOf = storetest.Must, storetest.ErrOf

// A planter lays a record down with the server's own client, as format version 1 has it.
// Like the golden records, these are never changed to make a test pass.
type planter func(ctx context.Context, key string, value []byte) error

var goldenServers = map[string]func(t *testing.T) (backend.Store, planter){
	"redis": func(t *testing.T) (backend.Store, planter) {
		client := testserver.StartRedis(t, testserver.Options{}).Admin
		return redis.New(client, redis.Options{}), func(ctx context.Context, key string, value []byte) error {
			return client.Set(ctx, key, value, time.Hour).Err()
		}
	},
	"etcd": func(t *testing.T) (backend.Store, planter) {
		client, err := clientv3.NewFromURL(testserver.StartEtcd(t, 1, testserver.Options{}).Hosts())
		must(t, err)
		t.Cleanup(func() { _ = client.Close() })
		lease, err := client.Grant(t.Context(), 3600)
		must(t, err)
		return etcd.New(client, etcd.Options{}), func(ctx context.Context, key string, value []byte) error {
			return errOf(client.Put(ctx, key, string(value), clientv3.WithLease(lease.ID)))
		}
	},
	"zk": func(t *testing.T) (backend.Store, planter) {
		conn, _, err := gozk.Connect([]string{testserver.StartZooKeeper(t, 1, testserver.Options{}).Hosts()}, time.Minute, gozk.WithLogger(log.New(io.Discard, "", 0)))
		must(t, err)
		t.Cleanup(conn.Close)
		return zk.New(conn, zk.Options{}), func(_ context.Context, key string, value []byte) error {
			const guard, header = "a0a1a2a3a4a5a6a7", "01 a0a1a2a3a4a5a6a7 000000000036ee80"
			shard, acl := fmt.Sprintf("/dedup/%02x", byte(crc32.ChecksumIEEE([]byte(key)))), gozk.WorldACL(gozk.PermAll)
			for _, parent := range []string{"/dedup", shard} {
				_, _ = conn.Create(parent, nil, 0, acl) // it may be there
			}
			return errOf(conn.Multi(
				&gozk.CreateRequest{Path: shard + "/" + key, Data: append(golden.FromHex(t, header), value...), Acl: acl},
				&gozk.CreateRequest{Path: shard + "/" + key + "/" + guard, Acl: acl},
			))
		}
	},
	"postgres": func(t *testing.T) (backend.Store, planter) {
		pool, err := pgxpool.New(t.Context(), testserver.PostgresAt(testserver.StartPostgres(t, testserver.Options{}).Addr))
		must(t, err)
		t.Cleanup(pool.Close)
		must(t, errOf(pool.Exec(t.Context(), `
			CREATE TABLE dedup_records (key text COLLATE "C" PRIMARY KEY, value bytea NOT NULL, expires_at timestamptz NOT NULL);
			CREATE SEQUENCE dedup_fences`)))
		return postgres.New(pool, postgres.Options{}), func(ctx context.Context, key string, value []byte) error {
			return errOf(pool.Exec(ctx, `INSERT INTO dedup_records VALUES ($1, $2, now() + interval '1 hour')`, key, value))
		}
	},
	"mysql": func(t *testing.T) (backend.Store, planter) {
		db, err := sql.Open("mysql", testserver.MySQLDSN(testserver.StartMySQL(t, testserver.Options{}).Addr))
		must(t, err)
		t.Cleanup(func() { _ = db.Close() })
		must(t, errOf(db.ExecContext(t.Context(), `
			CREATE TABLE dedup_records (record_key VARBINARY(200) PRIMARY KEY, value MEDIUMBLOB, expires_at DATETIME(6) NOT NULL)`)))
		return mysql.New(db, mysql.Options{}), func(ctx context.Context, key string, value []byte) error {
			return errOf(db.ExecContext(ctx, `INSERT INTO dedup_records VALUES (?, ?, UTC_TIMESTAMP() + INTERVAL 1 HOUR)`, key, value))
		}
	},
	"sqlite": func(t *testing.T) (backend.Store, planter) {
		path := filepath.Join(t.TempDir(), "dedup.db")
		conn, err := sqlite3.Open(path)
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		must(t, conn.Exec(`PRAGMA busy_timeout = 60000; PRAGMA application_id = 1684305264; PRAGMA user_version = 1;
			CREATE TABLE dedup_records (key TEXT NOT NULL UNIQUE, expires_at INTEGER, value BLOB NOT NULL) STRICT;
			CREATE INDEX dedup_records_expiring ON dedup_records (expires_at) WHERE expires_at IS NOT NULL;
			CREATE INDEX dedup_records_listed ON dedup_records (key) WHERE expires_at IS NULL;
			CREATE TABLE dedup_fences (latest INTEGER NOT NULL) STRICT;
			INSERT INTO dedup_fences VALUES (0)`))
		store, err := backend.Open(t.Context(), storetest.SQLiteAt(path))
		must(t, err)
		return store, func(_ context.Context, key string, value []byte) error {
			return conn.Exec(fmt.Sprintf(`INSERT INTO dedup_records VALUES ('%s', (unixepoch() + 3600) * 1000000, x'%x')`, key, value))
		}
	},
}

func TestGoldenRecordsAreReadFromEveryServer(t *testing.T) {
	for name, start := range goldenServers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store, plant := start(t)
			t.Cleanup(func() { must(t, store.Close()) })
			for name, record := range golden.Records {
				t.Run(name, func(t *testing.T) {
					namespace := strings.ReplaceAll(name, " ", "-") // since some share a key
					must(t, plant(t.Context(), strings.Replace(record.Key, "dedup", namespace, 1), golden.FromHex(t, record.Value)))
					g := storetest.New(t, store, dedup.WithNamespace(namespace), dedup.WithTimeout(time.Minute))
					record.Check(t, g)
				})
			}
		})
	}
}

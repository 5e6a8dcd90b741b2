// Package mysql is a store in a MySQL or MariaDB table, for teams that run nothing else.
// It is tested on MariaDB and MySQL 9. Its SQL is also documented for MySQL 8, but has not been run there.
//
// Its answers outlive a failover only with semi-synchronous replication that never times out.
// It is not safe on a cluster in which several servers take writes. It commits by itself, so to
// have a mark commit together with your own writes, use package inbox.
//
// Records expire by the server's wall clock, and each open store purges expired
// rows in the background. The tables are created when they are first needed.
//
// Importing the package registers this URL, and the same with mysql+tls://:
//
//	mysql://[user[:password]@]host[:3306][,host...]/database[?tls=true]
package mysql

import (
	"cmp"
	"database/sql"
	"sync/atomic"

	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

const (
	// A call takes twice the bytes that it does on PostgreSQL. On a narrow link, larger batches hold up renewals.
	maxBatch = 128
	// maxBatches is how many connections the calls use, if the pool can spare as many.
	maxBatches = 10
)

// Options configures a [Store]. The pool's default database holds its tables.
type Options struct{}

// A Store is a [backend.Store] on MySQL or MariaDB. Concurrent calls share one transaction.
//
// It has the methods of a [storekit.Store].
type Store struct {
	*kit
	db       *sql.DB
	ownsDB   bool
	slots    *sqlstore.Slots[string] // by tag
	endPurge func()

	tablesChecked atomic.Bool
	oneByOne      atomic.Bool // the pool's connections take only one statement in a request
}

// The alias keeps the embedded field unexported.
type kit = storekit.Store

// New returns a store on the caller's pool, which must use github.com/go-sql-driver/mysql.
// The store never closes the pool, and leaves the settings of its sessions as it found them.
// Close the store to end its purger.
//
// With multiStatements=true in the pool's DSN a batch takes one round trip, and otherwise seven to ten.
// If work can take all of the pool's connections, it starves the renewal of its own lease, so
// prefer a pool that the store has to itself.
func New(db *sql.DB, _ Options) *Store { return start(db, false) }

func start(db *sql.DB, ownsDB bool) *Store {
	conns := cmp.Or(db.Stats().MaxOpenConnections, maxBatches) // 0 stands for no limit
	s := &Store{db: db, ownsDB: ownsDB}
	s.slots = sqlstore.NewSlots(conns, s.runningTags)
	s.kit = storekit.New(storekit.Config{
		Name: "mysql", Send: s.send, MaxBatch: maxBatch, MaxInFlight: min(s.slots.Size(), maxBatches),
		HonorsDeadline: true, Close: s.shutDown, Outer: s,
	})
	s.endPurge = sqlstore.StartPurger(s.purge)
	return s
}

func (s *Store) shutDown() error {
	s.endPurge()
	s.slots.Close()
	if s.ownsDB {
		_ = s.db.Close() // it fails if a server has gone and cannot be told goodbye, which is no harm
	}
	return nil
}

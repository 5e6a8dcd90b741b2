// Package postgres is a store in a PostgreSQL table, for teams that run nothing else.
//
// Its answers outlive a failover to a synchronous standby. A failover to an
// asynchronous replica loses acknowledged writes. It commits by itself, so to have
// a mark commit together with your own writes, use package inbox.
//
// Records expire by the server's wall clock, and each open store purges expired
// rows in the background. The table is created when it is first needed.
//
// Importing the package registers this URL, and the same with postgresql://:
//
//	postgres://[user[:password]@]host[:5432][,host...][/database][?sslmode=...]
package postgres

import (
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/standby"
)

const (
	maxBatch = 256
	// maxBatches is how many connections the calls use, if the pool can spare as many.
	maxBatches = 10
)

// closeGrace is how long Close waits for the connections to end cleanly, before it cuts them.
const closeGrace = time.Second

// Options configures a [Store]. The pool's search_path decides which schema holds its table.
type Options struct{}

// A Store is a [backend.Store] and a [backend.Lister] on PostgreSQL. Concurrent calls share one transaction.
//
// It has the methods of a [storekit.Store].
type Store struct {
	*kit
	pool     *pgxpool.Pool
	cutConns func() // cuts the pool's connections; nil if the pool is borrowed
	endPurge func()
	lister   *sqlstore.Lister

	slots *sqlstore.Slots[int32] // by process id
	// keepsAbandoned is set if an abandoned session also keeps its place in the pool. Otherwise a pool with a minimum size would
	// open another connection for each. That needs a pool with a spare connection for the slots' check. The pool must
	// also be ours, since it cannot close until all its connections are released.
	keepsAbandoned bool

	lastReset      atomic.Pointer[time.Time]
	replicated     standby.Horizon
	cancelledWaits atomic.Int64 // stays 0 on a borrowed pool, whose warnings the store cannot receive
}

// The alias keeps the embedded field unexported.
type kit = storekit.Store

// New returns a store on the caller's pool, which it never closes. Close the store
// to end its purger. If work can take all of the pool's connections, it starves the
// renewal of its own lease, so prefer a pool that the store has to itself.
func New(pool *pgxpool.Pool, _ Options) *Store {
	s := &Store{}
	s.start(pool)
	return s
}

func (s *Store) start(pool *pgxpool.Pool) {
	s.pool = pool
	size := int(pool.Config().MaxConns)
	s.slots = sqlstore.NewSlots(size, s.busySessions)
	s.keepsAbandoned = s.cutConns != nil && size > s.slots.Size()
	s.kit = storekit.New(storekit.Config{
		Name: "postgres", Send: s.send, MaxBatch: maxBatch, MaxInFlight: min(s.slots.Size(), maxBatches),
		HonorsDeadline: true, PatchFrom: sqlstore.PatchFrom, PatchRewrites: true, Close: s.shutDown, Outer: s,
	})
	s.lister = sqlstore.NewLister(s.Name(), s.queryPage)
	s.endPurge = sqlstore.StartPurger(s.purge)
}

func (s *Store) shutDown() error {
	s.endPurge()
	s.lister.Close()
	s.slots.Close()
	if s.cutConns != nil {
		// pgx gives a silent server 15 s for each query that it tries to cancel.
		timer := time.AfterFunc(closeGrace, s.cutConns)
		defer timer.Stop()
		s.pool.Close()
	}
	return nil
}

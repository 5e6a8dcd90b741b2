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
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

const (
	// maxBatch is half of PostgreSQL's, because a call takes twice the bytes here. On a narrow link, larger batches
	// would delay renewals.
	maxBatch = 128
	// maxBatches is how many connections the calls use, if the pool can spare as many.
	maxBatches = 10
)

// Options configures a [Store]. The pool's default database holds its tables.
type Options struct{}

// A Store is a [backend.Store] and a [backend.Lister] on MySQL or MariaDB. Concurrent calls share one transaction.
//
// It has the methods of a [storekit.Store].
type Store struct {
	*kit
	db       *sql.DB
	ownsDB   bool
	slots    *sqlstore.Slots[string] // by tag
	endPurge func()
	lister   *sqlstore.Lister

	inserts, updates forecast // of the two kinds of shortcut

	tablesChecked atomic.Bool
	indexRenamed  atomic.Bool // the table has no index with the name that the schema gives it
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
// prefer a pool that the store has to itself. A store that is opened by its URL has one, and
// answers most calls with a single statement, which costs about a third as much.
func New(db *sql.DB, _ Options) *Store {
	s := &Store{}
	s.start(db)
	return s
}

func (s *Store) start(db *sql.DB) {
	s.db = db
	conns := cmp.Or(db.Stats().MaxOpenConnections, maxBatches) // 0 stands for no limit
	s.slots = sqlstore.NewSlots(conns, s.runningTags)
	s.kit = storekit.New(storekit.Config{
		Name: "mysql", Send: s.send, MaxBatch: maxBatch, MaxInFlight: min(s.slots.Size(), maxBatches),
		HonorsDeadline: true, PatchFrom: sqlstore.PatchFrom, PatchRewrites: true, Close: s.shutDown, Outer: s,
	})
	s.lister = sqlstore.NewLister(s.Name(), s.queryPage)
	s.endPurge = sqlstore.StartPurger(s.purge)
}

func (s *Store) shutDown() error {
	s.endPurge()
	s.lister.Close()
	s.slots.Close()
	if s.ownsDB {
		_ = s.db.Close() // it fails only if a server is unreachable, which does not matter now
	}
	return nil
}

func (s *Store) send(ctx context.Context, ops []*storekit.Op) error {
	if len(ops) == 1 {
		// A lone call delays no other, so it goes on waiting for its row until ctx ends.
		s.answer(ctx, ops)
		for timedOutOnLock(ops[0].Err) {
			s.answer(ctx, ops)
		}
		return nil
	}
	ops = sqlstore.InKeyOrder(ops)
	s.answer(ctx, ops)
	sqlstore.ResendAlone(ops, timedOutOnLock, func(alone []*storekit.Op) { s.answer(ctx, alone) })
	return nil
}

// answer gives each op its answer, or all of them one error.
func (s *Store) answer(ctx context.Context, ops []*storekit.Op) {
	err := s.withTables(ctx, func() error { return s.run(ctx, ops) })
	if err != nil {
		for _, op := range ops {
			op.Err = err
		}
	}
}

// withTables calls use. It first checks or creates the tables, if this store has not done so yet or they have been dropped since.
func (s *Store) withTables(ctx context.Context, use func() error) error {
	if s.tablesChecked.Load() {
		err := use()
		if codeOf(err) != noSuchTable {
			return err
		}
	}
	if err := s.ensureTables(ctx); err != nil {
		return err
	}
	s.tablesChecked.Store(true)
	return use()
}

// run answers a batch by a shortcut if it can, and otherwise by a transaction.
func (s *Store) run(ctx context.Context, b batch) error {
	forecast := s.forecastFor(b)
	if forecast == nil {
		return s.runTransaction(ctx, b)
	}
	if forecast.isGood() {
		err := s.takeShortcut(ctx, b)
		if err == nil {
			return nil
		}
		forecast.noteMiss()
		if !errors.Is(err, errMissed) {
			return err
		}
	}
	if err := s.runTransaction(ctx, b); err != nil {
		return err
	}
	forecast.learnFrom(b)
	return nil
}

func (s *Store) runTransaction(ctx context.Context, b batch) error {
	results, err := s.transact(ctx, b.statements()...)
	if err != nil {
		return err
	}
	return b.setAnswers(results)
}

// The server's error numbers that the store acts on. MySQL and MariaDB agree on them.
const (
	diskFull        = 1021
	duplicateKey    = 1062
	syntaxError     = 1064
	tableFull       = 1114
	noSuchTable     = 1146
	noSuchIndex     = 1176
	lockWaitTimeout = 1205
	deadlock        = 1213
	refusedByOption = 1290 // such as read_only
	outOfRange      = 1690
)

var errReadOnly = errors.New("the server is read-only, so it may be a replica or a former primary")

func codeOf(err error) uint16 {
	if refusal, ok := errors.AsType[*gomysql.MySQLError](err); ok {
		return refusal.Number
	}
	return 0
}

// isServerError reports whether err is the server's own answer, and not a failure to reach it.
func isServerError(err error) bool { return codeOf(err) != 0 }

func timedOutOnLock(err error) bool { return codeOf(err) == lockWaitTimeout }

// explain says what a server's error means for the store.
func explain(err error) error {
	switch codeOf(err) {
	case outOfRange:
		// The store makes a statement fail by overflowing a sum. The error quotes that sum, and only the one of newValue has a length.
		if strings.Contains(err.Error(), "length(") {
			return errOverPacket
		}
		return errReadOnly
	case diskFull, tableFull:
		return fmt.Errorf("%w: %w", backend.ErrFull, err)
	}
	return err
}

// Package sqlite is a store in one file, which the processes of one host share. It needs no server and no cgo.
//
// It does not work across hosts, or on a network file system. A process that is stopped in the middle of
// a write blocks all others, until it goes on or dies. Records expire by the host's wall clock, so a step
// forward ends leases early, and a step back keeps records longer.
//
// Importing the package registers this URL, in whose path %, ?, # and $ must be percent-encoded:
//
//	sqlite:///var/lib/shop/dedup.db
//	sqlite:///C:/shop/dedup.db
//
// Each write is on the disk before it is answered. Concurrent calls share one transaction.
//
// # The files
//
// The store makes the file and its folder for their owner alone. While the file is in use, and after a crash, the
// files with the endings -wal and -shm are part of it. So containers must share the folder, and not just the file.
// To share the store with another user, give a common group the right to write to the folder and the file.
//
// The file is the store's alone, and any other database is refused. SQLite has one writer at a time,
// so a handler's transaction in the same file would block the renewal of that handler's lease.
//
// If one of the three files is deleted or replaced, all calls fail until the store is opened again. Stop
// every process before you restore a backup, and delete the -wal and -shm files, which would corrupt it.
//
// Expired rows are purged, and their room is used again. The file does not shrink. The -wal file stays
// under about 40 MiB, except while another program, such as a backup, keeps a read transaction open.
//
// A build tag of github.com/ncruces/go-sqlite3 that changes its locks must be the same in all programs that share a file.
package sqlite

import (
	"context"
	"errors"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

func init() {
	backend.Register("sqlite", func(ctx context.Context, u *backend.URL) (backend.Store, error) {
		if u.MustExist && isMissing(u.Path) {
			return nil, badPath("%s does not exist; if this host has never used it, take it out of the URL", u.Path)
		}
		s, err := open(ctx, u.Path, time.Now)
		if err != nil {
			return nil, err
		}
		return s, nil
	})
}

const (
	maxBatch = 256
	// maxBatches is the kit's minimum. The batches take turns on one connection, so more of them would only be smaller.
	maxBatches = 2
)

// A store is a [backend.Store], a [backend.Lister] and a [backend.Auditor].
type store struct {
	*storekit.Store
	db       *database
	lister   *sqlstore.Lister
	endPurge func()
}

func open(ctx context.Context, path string, clock func() time.Time) (*store, error) {
	db, err := openDatabase(ctx, path, clock)
	if err != nil {
		return nil, err
	}
	s := &store{db: db}
	// HonorsDeadline stays unset, since nothing can interrupt a wait for the disk.
	s.Store = storekit.New(storekit.Config{
		Name: "sqlite", Send: s.send, MaxBatch: maxBatch, MaxInFlight: maxBatches, Close: s.shutDown, Outer: s,
	})
	s.lister = sqlstore.NewLister(s.Name(), db.queryPage)
	s.endPurge = sqlstore.StartPurger(db.purgeStep)
	return s, nil
}

func (s *store) shutDown() error {
	s.endPurge()
	s.lister.Close()
	return s.db.close()
}

// List implements [backend.Lister].
func (s *store) List(ctx context.Context, list, cursor string) (keys []string, next string, err error) {
	return s.lister.List(ctx, list, cursor)
}

func (s *store) send(ctx context.Context, ops []*storekit.Op) error {
	err := s.db.answer(ctx, ops)
	if !errors.Is(err, backend.ErrFull) {
		return err
	}
	// A full disk fails only the writes.
	var reads []*storekit.Op
	for _, op := range ops {
		op.Err = err
		if op.Kind == storekit.Get {
			reads = append(reads, op)
		}
	}
	if len(reads) == 0 {
		return nil
	}
	return s.db.answer(ctx, reads)
}

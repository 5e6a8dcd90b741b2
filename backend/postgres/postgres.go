// Package postgres is a store in a PostgreSQL table, for teams that run nothing else.
//
// It is as durable as the primary. A failover to an asynchronous replica loses
// acknowledged writes. It commits by itself, so to have a mark commit together
// with your own writes, use package inbox.
//
// Records expire by the server's wall clock, and each open store purges expired
// rows in the background. The table is created when it is first needed.
//
// Importing the package registers this URL, and the same with postgresql://:
//
//	postgres://[user[:password]@]host[:5432][,host...][/database][?sslmode=...]
package postgres

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/args"
)

// Each call is one round trip and one transaction: expire, its own statement, and read.
const (
	// An expired row that was left standing could be revived by a Swap that saw it just in time.
	expire = `DELETE FROM dedup_records WHERE key = $1 AND expires_at <= clock_timestamp()`

	// A write that waited for a rival cannot see the rival's row. A later statement can.
	read = `SELECT value FROM dedup_records WHERE key = $1`

	create = `INSERT INTO dedup_records (key, value, expires_at)
		VALUES ($1, $2, clock_timestamp() + $3::bigint * interval '1 millisecond') ON CONFLICT (key) DO NOTHING`
	swap = `UPDATE dedup_records SET value = $3, expires_at = clock_timestamp() + $4::bigint * interval '1 millisecond'
		WHERE key = $1 AND value = $2`
	remove = `DELETE FROM dedup_records WHERE key = $1 AND value = $2`

	// The lock keeps a successor from drawing its number first.
	fence = `SELECT nextval('dedup_fences') FROM (SELECT FROM dedup_records WHERE key = $1 AND value = $2 FOR SHARE) AS held`
)

// The SQLSTATE codes that the store acts on.
const (
	serializationFailure = "40001"
	undefinedTable       = "42P01"
	diskFull             = "53100"
)

var errClosed = fmt.Errorf("postgres: store is %w", backend.ErrClosed)

// Options configures a [Store]. The pool's search_path decides which schema holds its table.
type Options struct{}

// A Store is a [backend.Store] on PostgreSQL.
type Store struct {
	pool     *pgxpool.Pool
	ownsPool bool
	open     context.Context // ends at Close
	close    context.CancelFunc
	purged   chan struct{} // closed when the purger has ended
}

// New returns a store on the caller's pool, which it never closes. Close the store
// to end its purger. If work can take all of the pool's connections, it starves the
// renewal of its own lease, so prefer a pool that the store has to itself.
func New(pool *pgxpool.Pool, _ Options) *Store {
	s := &Store{pool: pool, purged: make(chan struct{})}
	s.open, s.close = context.WithCancel(context.Background())
	go s.purge()
	return s
}

// Name implements [backend.Namer].
func (s *Store) Name() string { return "postgres" }

// Create implements [backend.Store].
func (s *Store) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, value); err != nil {
		return nil, err
	}
	return s.writeIf(ctx, key, nil, create, value, millis(ttl))
}

// Swap implements [backend.Store].
func (s *Store) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, old, value); err != nil {
		return nil, err
	}
	return s.writeIf(ctx, key, old, swap, old, value, millis(ttl))
}

// Delete implements [backend.Store].
func (s *Store) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return nil, err
	}
	return s.writeIf(ctx, key, old, remove, old)
}

// Get implements [backend.Store].
func (s *Store) Get(ctx context.Context, key string) (current []byte, err error) {
	if err := args.Check(ctx, key); err != nil {
		return nil, err
	}
	err = s.transact(ctx, key, func(b *pgx.Batch) { b.Queue(read, key).QueryRow(into(&current)) })
	if err != nil {
		return nil, err
	}
	return current, nil
}

// Fence implements [backend.Store].
func (s *Store) Fence(ctx context.Context, key string, old []byte) (number uint64, err error) {
	if err := args.Check(ctx, key, old); err != nil {
		return 0, err
	}
	err = s.transact(ctx, key, func(b *pgx.Batch) { b.Queue(fence, key, old).QueryRow(into(&number)) })
	if err != nil {
		return 0, err
	}
	return number, nil
}

// Close implements [backend.Store].
func (s *Store) Close() error {
	s.close()
	<-s.purged
	if s.ownsPool {
		s.pool.Close()
	}
	return nil
}

// writeIf runs a statement that acts if old stands, which is nil for no record.
func (s *Store) writeIf(ctx context.Context, key string, old []byte, statement string, params ...any) (current []byte, err error) {
	// If it did not act and yet old stands, the row changed between the two statements.
	for acted := false; ; {
		err := s.transact(ctx, key, func(b *pgx.Batch) {
			b.Queue(statement, append([]any{key}, params...)...).Exec(func(tag pgconn.CommandTag) error {
				acted = tag.RowsAffected() > 0
				return nil
			})
			b.Queue(read, key).QueryRow(into(&current))
		})
		if err != nil {
			return nil, err
		}
		if acted || !bytes.Equal(current, old) {
			return current, nil
		}
	}
}

// transact runs the queued statements on a key whose row, if it has one, is live.
func (s *Store) transact(ctx context.Context, key string, queue func(*pgx.Batch)) error {
	for created := false; s.open.Err() == nil; {
		var b pgx.Batch
		b.Queue(expire, key)
		queue(&b)
		err := s.pool.SendBatch(ctx, &b).Close()
		switch code := codeOf(err); {
		case err == nil:
			return nil
		case code == serializationFailure: // where the default isolation is stricter than READ COMMITTED
			continue
		case code == undefinedTable && !created:
			if created, err = true, s.createSchema(ctx); err == nil {
				continue
			}
		case code == diskFull:
			err = fmt.Errorf("%w: %w", backend.ErrFull, err)
		}
		return fmt.Errorf("postgres: %w", err)
	}
	return errClosed
}

// into leaves the zero value if there is no row.
func into[T any](result *T) func(pgx.Row) error {
	return func(row pgx.Row) error {
		*result = *new(T)
		if err := row.Scan(result); !errors.Is(err, pgx.ErrNoRows) {
			return err
		}
		return nil
	}
}

func codeOf(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}

func millis(ttl time.Duration) int64 { return int64((ttl-1)/time.Millisecond) + 1 }

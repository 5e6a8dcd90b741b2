// Package zk is a store on a stock ZooKeeper.
//
// On an ensemble, set forceSnapshotSync=true in zoo.cfg. Without it, ZooKeeper 3.8.0
// can lose writes on a server that catches up with a leader. The store sees through
// such a follower, but if that is then elected, the records are gone.
//
// Records expire by the leader's wall clock. If that steps forward, or a new
// leader's is ahead, they expire early. ZooKeeper deletes nothing by itself, so
// each open store sweeps expired nodes in the background.
//
// Importing the package registers this URL, and zk+tls for TLS:
//
//	zk://[user:password@]host[:2181][,host...][/root]
package zk

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"sync/atomic"
	"time"

	gozk "github.com/go-zookeeper/zk"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/args"
)

// maxCalls limits the calls that are inside the client, which has no contexts
// and may keep them long after their callers have left.
const maxCalls = 512

var errClosed = fmt.Errorf("zk: store is %w", backend.ErrClosed)

// Options configures a [Store].
type Options struct {
	// Root is the path of the node under which all is kept, "/dedup" by default.
	// It is created when needed. Keep nothing else under it.
	Root string

	// ACL is given to each node that the store creates. By default anyone may do anything.
	ACL []gozk.ACL
}

// A Store is a [backend.Store] on ZooKeeper.
type Store struct {
	tree       tree
	calls      chan struct{}
	open       context.Context // ends at Close
	close      context.CancelFunc
	swept      chan struct{} // closed when the sweeper has ended
	disconnect func()        // nil on a borrowed connection
	moveOn     func()        // to another server; nil if there is none, or the connection is borrowed
	left       atomic.Int64  // the last session that moveOn ended
}

// New returns a store on the caller's connection, which it never closes. Close
// the store to end its sweeper.
func New(conn *gozk.Conn, opts Options) *Store {
	if len(opts.ACL) == 0 {
		opts.ACL = gozk.WorldACL(gozk.PermAll)
	}
	s := &Store{
		tree:  tree{conn: conn, root: path.Join("/", cmp.Or(opts.Root, "dedup")), acl: opts.ACL},
		calls: make(chan struct{}, maxCalls),
		swept: make(chan struct{}),
	}
	s.open, s.close = context.WithCancel(context.Background())
	go s.sweep()
	return s
}

// Name implements [backend.Namer].
func (s *Store) Name() string { return "zk" }

// Create implements [backend.Store].
func (s *Store) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, value); err != nil {
		return nil, err
	}
	n := newNode(s.tree.pathOf(key), value, ttl)
	return call(ctx, s, func() ([]byte, error) {
		err := s.tree.create(n)
		if !errors.Is(err, gozk.ErrNodeExists) {
			return value, err
		}
		other, err := s.tree.load(n.path)
		if err == nil && other == nil {
			err = errChanged
		}
		return other.valueOrNil(), err
	})
}

// Swap implements [backend.Store].
func (s *Store) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, old, value); err != nil {
		return nil, err
	}
	value = bytes.Clone(value) // the call may outlive its caller
	return s.changeIf(ctx, key, old, func(n *node) ([]byte, error) {
		n.value, n.ttl = value, ttl
		return value, s.tree.update(n)
	})
}

// Delete implements [backend.Store].
func (s *Store) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return nil, err
	}
	return s.changeIf(ctx, key, old, func(n *node) ([]byte, error) { return nil, s.tree.remove(n) })
}

// Get implements [backend.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	if err := args.Check(ctx, key); err != nil {
		return nil, err
	}
	n, err := s.load(ctx, key)
	return n.valueOrNil(), err
}

// Fence implements [backend.Store]. The fence is the zxid that wrote old.
func (s *Store) Fence(ctx context.Context, key string, old []byte) (uint64, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return 0, err
	}
	n, err := s.load(ctx, key)
	if !bytes.Equal(n.valueOrNil(), old) {
		return 0, err
	}
	return uint64(n.stat.Mzxid), nil
}

// Close implements [backend.Store].
func (s *Store) Close() error {
	s.close()
	<-s.swept
	if s.disconnect != nil {
		s.disconnect()
	}
	return nil
}

func (s *Store) load(ctx context.Context, key string) (*node, error) {
	return call(ctx, s, func() (*node, error) { return s.tree.load(s.tree.pathOf(key)) })
}

func (s *Store) changeIf(ctx context.Context, key string, old []byte, change func(*node) ([]byte, error)) ([]byte, error) {
	want := string(old) // a copy, as the call may outlive its caller
	return call(ctx, s, func() ([]byte, error) {
		n, err := s.tree.load(s.tree.pathOf(key))
		if n == nil || string(n.value) != want {
			return n.valueOrNil(), err
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		return change(n)
	})
}

// call runs try until it does not report errChanged, and returns when ctx ends
// even if try is still blocked in the client.
func call[T any](ctx context.Context, s *Store, try func() (T, error)) (zero T, _ error) {
	if s.open.Err() != nil {
		return zero, errClosed
	}
	select {
	case s.calls <- struct{}{}:
	case <-ctx.Done():
		return zero, ctx.Err()
	}
	var (
		result T
		err    = errChanged
		done   = make(chan struct{})
	)
	go func() {
		defer func() { <-s.calls }()
		defer close(done)
		for errors.Is(err, errChanged) {
			if err = ctx.Err(); err == nil {
				result, err = try()
			}
		}
	}()
	select {
	case <-done:
	case <-ctx.Done():
		return zero, ctx.Err()
	}
	if err != nil {
		s.leaveIfDiverged(ctx, err)
		return zero, fmt.Errorf("under %s: %w", s.tree.root, err)
	}
	return result, nil
}

// leaveIfDiverged warns as well, since a retry on the next server hides the error.
func (s *Store) leaveIfDiverged(ctx context.Context, err error) {
	diverged, ok := errors.AsType[*divergedError](err)
	if ok && s.moveOn != nil && s.tree.conn.SessionID() == diverged.session && s.left.Swap(diverged.session) != diverged.session {
		slog.WarnContext(ctx, "dedup: leaving a ZooKeeper server", "error", err)
		s.moveOn()
	}
}

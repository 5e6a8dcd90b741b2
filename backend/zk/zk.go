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
	"cmp"
	"context"
	"path"
	"sync/atomic"

	gozk "github.com/go-zookeeper/zk"

	"github.com/dedup/dedup/backend/storekit"
)

// maxCalls limits the calls that are inside the client, which has no contexts
// and may keep them long after their callers have left.
const maxCalls = 1024

// Options configures a [Store].
type Options struct {
	// Root is the path of the node under which all is kept, "/dedup" by default.
	// It is created when needed. Keep nothing else under it.
	Root string

	// ACL is given to each node that the store creates. By default anyone may do anything.
	ACL []gozk.ACL
}

// A Store is a [backend.Store] on ZooKeeper.
//
// It has the methods of a [storekit.Store].
type Store struct {
	*kit
	tree       tree
	throttle   *throttle
	open       context.Context // ends at Close
	endSweep   context.CancelFunc
	swept      chan struct{} // closed when the sweepers have ended
	disconnect func()        // nil on a borrowed connection
	moveOn     func()        // to another server; nil if there is none, or the connection is borrowed
	left       atomic.Int64  // the last session that moveOn ended
}

// The alias keeps the embedded field unexported.
type kit = storekit.Store

// New returns a store on the caller's connection, which it never closes. Close
// the store to end its sweeper.
func New(conn *gozk.Conn, opts Options) *Store {
	if len(opts.ACL) == 0 {
		opts.ACL = gozk.WorldACL(gozk.PermAll)
	}
	s := &Store{
		tree:     tree{conn: conn, root: path.Join("/", cmp.Or(opts.Root, "dedup")), acl: opts.ACL},
		throttle: newThrottle(),
		swept:    make(chan struct{}),
	}
	// A Multi is all or nothing, so one duplicate would fail a whole batch. Calls go one by one
	// instead, and the client pipelines them on its connection.
	s.kit = storekit.New(storekit.Config{Name: "zk", Send: s.send, MaxInFlight: maxCalls, Close: s.shutDown, Outer: s})
	s.open, s.endSweep = context.WithCancel(context.Background())
	go s.sweep()
	return s
}

func (s *Store) shutDown() error {
	s.endSweep()
	<-s.swept
	if s.disconnect != nil {
		s.disconnect()
	}
	return nil
}

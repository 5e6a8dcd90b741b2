// Package etcd is a store on etcd 3.4 or later. It keeps every acknowledged write
// for as long as a majority of the members keep their disks.
//
// Expiry is coarse. A record can outlive its TTL by 5% and 2.5 s, and a change
// of leader starts every TTL again. The cluster must compact its history, which
// it does not do by default: see --auto-compaction-retention.
//
// Importing the package registers this URL, and etcd+tls for TLS:
//
//	etcd://[user:password@]host[:2379][,host...]
package etcd

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/dedup/dedup/backend/storekit"
)

const (
	// maxBatch is what fits the default --max-txn-ops of 128, which counts both levels of a transaction.
	// A call's own level has up to two operations: on the record, and on its entry in a list.
	maxBatch = 126
	// maxBatches is large enough to keep a distant cluster busy. All batches share one connection.
	maxBatches = 20
	// batchCost is high because a transaction goes through gRPC, Raft and a write to disk, however few calls it has.
	batchCost = time.Millisecond
)

// Options configures a [Store].
type Options struct{}

// A Store is a [backend.Store] and a [backend.Lister] on etcd. Concurrent calls share one transaction, and
// a write now and then needs a new lease first.
//
// It has the methods of a [storekit.Store].
type Store struct {
	*kit
	members     members
	leases      leases
	entries     entryNames
	lifetime    context.Context // ends at Close
	endLifetime context.CancelFunc
}

// The alias keeps the embedded field unexported.
type kit = storekit.Store

// New returns a store on the caller's client, which it never closes. Closing the
// store revokes no lease, since the records must stay.
func New(client *clientv3.Client, _ Options) *Store {
	s := newStore(client.Username != "")
	s.members.clients = []*clientv3.Client{client}
	s.members.borrowed = true
	return s
}

func newStore(authenticated bool) *Store {
	s := &Store{leases: leases{maxKeys: keysPerLease(authenticated)}}
	s.lifetime, s.endLifetime = context.WithCancel(context.Background())
	s.kit = storekit.New(storekit.Config{
		Name: "etcd", Send: s.send, MaxBatch: maxBatch, MaxInFlight: maxBatches, BatchCost: batchCost,
		HonorsDeadline: true, Close: s.shutDown, Outer: s,
	})
	return s
}

func (s *Store) shutDown() error {
	s.endLifetime()
	return s.members.close()
}

// suspectAfter is how long a member may leave a call unanswered before later calls avoid it. It is shorter than
// the time that a renewal of a 2 s lock waits, so that the renewal's second try goes to another member.
const suspectAfter = 500 * time.Millisecond

// members has a client for each member of the cluster. It sends all calls through one of them, and moves to the next
// when a call fails or hangs. A single client for all endpoints would use them round-robin, and so every caller would
// soon be waiting for a frozen member.
type members struct {
	clients  []*clientv3.Client
	current  atomic.Uint32 // modulo the number of clients
	borrowed bool
}

// ask makes a call on the current member.
func ask[T any](ctx context.Context, m *members, call func(context.Context, *clientv3.Client) (T, error)) (reply T, err error) {
	current := m.current.Load()
	moveOn := func() { m.current.CompareAndSwap(current, current+1) }
	if len(m.clients) > 1 {
		timer := time.AfterFunc(suspectAfter, moveOn)
		defer timer.Stop()
	}
	// With WithRequireLeader, a member that is cut off from the leader refuses the call at once.
	reply, err = call(clientv3.WithRequireLeader(ctx), m.clients[current%uint32(len(m.clients))])
	if err != nil && !errors.Is(err, context.Canceled) {
		moveOn()
	}
	return reply, err
}

func (m *members) close() error {
	if m.borrowed {
		return nil
	}
	var errs []error
	for _, client := range m.clients {
		errs = append(errs, client.Close())
	}
	return errors.Join(errs...)
}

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
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/args"
)

var errClosed = fmt.Errorf("store is %w", backend.ErrClosed)

// Options configures a [Store].
type Options struct{}

// A Store is a [backend.Store] on etcd. Each call is one request, and a write now
// and then needs a new lease first.
type Store struct {
	members members
	owned   bool // Close closes the clients
	leases  leases
}

// New returns a store on the caller's client, which it never closes.
func New(client *clientv3.Client, _ Options) *Store {
	return &Store{members: members{clients: []*clientv3.Client{client}}}
}

// Name implements [backend.Namer].
func (s *Store) Name() string { return "etcd" }

// Create implements [backend.Store].
func (s *Store) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, value); err != nil {
		return nil, err
	}
	current, err := s.putIf(ctx, clientv3.Compare(clientv3.CreateRevision(key), "=", 0), key, value, ttl)
	if errors.Is(err, rpctypes.ErrNoSpace) {
		// A full cluster refuses the transaction even if it would write nothing.
		if current, getErr := s.Get(ctx, key); getErr == nil && current != nil {
			return current, nil
		}
	}
	return current, wrap(err)
}

// Swap implements [backend.Store].
func (s *Store) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, old, value); err != nil {
		return nil, err
	}
	current, err := s.putIf(ctx, holds(key, old), key, value, ttl)
	return current, wrap(err)
}

// Delete implements [backend.Store].
func (s *Store) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return nil, err
	}
	_, other, err := s.doIf(ctx, holds(key, old), key, clientv3.OpDelete(key))
	return other, wrap(err)
}

// Get implements [backend.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	if err := args.Check(ctx, key); err != nil {
		return nil, err
	}
	record, err := s.read(ctx, key)
	return record.GetValue(), wrap(err)
}

// Fence implements [backend.Store]. The fence is the revision that wrote old.
func (s *Store) Fence(ctx context.Context, key string, old []byte) (uint64, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return 0, err
	}
	record, err := s.read(ctx, key)
	if !bytes.Equal(record.GetValue(), old) {
		return 0, wrap(err)
	}
	return uint64(record.ModRevision), nil
}

// Close implements [backend.Store]. It revokes no lease, since the records must stay.
func (s *Store) Close() error {
	if s.members.closed.Swap(true) || !s.owned {
		return nil
	}
	var errs []error
	for _, client := range s.members.clients {
		errs = append(errs, client.Close())
	}
	return errors.Join(errs...)
}

func holds(key string, value []byte) clientv3.Cmp {
	return clientv3.Compare(clientv3.Value(key), "=", string(value))
}

func (s *Store) putIf(ctx context.Context, condition clientv3.Cmp, key string, value []byte, ttl time.Duration) ([]byte, error) {
	for {
		lease, err := s.leases.take(ctx, &s.members, ttl)
		if err != nil {
			return nil, err
		}
		done, other, err := s.doIf(ctx, condition, key, clientv3.OpPut(key, string(value), clientv3.WithLease(lease.id)))
		if done {
			return value, nil
		}
		lease.giveBack()
		if !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return other, err
		}
		lease.discard()
	}
}

// doIf applies op if the condition holds, and otherwise reads the key.
func (s *Store) doIf(ctx context.Context, condition clientv3.Cmp, key string, op clientv3.Op) (done bool, other []byte, err error) {
	reply, err := ask(ctx, &s.members, func(ctx context.Context, c *clientv3.Client) (*clientv3.TxnResponse, error) {
		return c.Txn(ctx).If(condition).Then(op).Else(clientv3.OpGet(key)).Commit()
	})
	if err != nil {
		return false, nil, err
	}
	if reply.Succeeded {
		return true, nil, nil
	}
	return false, first(reply.Responses[0].GetResponseRange().Kvs).GetValue(), nil
}

func (s *Store) read(ctx context.Context, key string) (*mvccpb.KeyValue, error) {
	reply, err := ask(ctx, &s.members, func(ctx context.Context, c *clientv3.Client) (*clientv3.GetResponse, error) { return c.Get(ctx, key) })
	if err != nil {
		return nil, err
	}
	return first(reply.Kvs), nil
}

func first(records []*mvccpb.KeyValue) *mvccpb.KeyValue {
	if len(records) == 0 {
		return nil
	}
	return records[0]
}

func wrap(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, rpctypes.ErrNoSpace):
		return fmt.Errorf("etcd: %w: %w", backend.ErrFull, err)
	default:
		return fmt.Errorf("etcd: %w", err)
	}
}

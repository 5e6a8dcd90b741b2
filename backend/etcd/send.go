package etcd

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/dedup/dedup/backend/internal/batch"
)

// maxNested is what fits the default --max-txn-ops of 128, which counts both levels.
const maxNested = 127

// send answers calls, in one transaction unless they share keys: etcd refuses to
// write a key twice in one.
func (s *Store) send(ctx context.Context, calls []*batch.Call) {
	for len(calls) > 0 {
		var round, later []*batch.Call
		firsts := map[string]*batch.Call{}
		for _, c := range calls {
			if c.SharesKey && firsts[c.Key] != nil {
				later = append(later, c)
				continue
			}
			if round = append(round, c); c.SharesKey {
				firsts[c.Key] = c
			}
		}
		s.sendRound(ctx, round)

		// Most often the others are duplicates, and the first answer is theirs too.
		calls = slices.DeleteFunc(later, func(c *batch.Call) bool {
			first := firsts[c.Key]
			if first == nil {
				return false
			}
			standing, err := first.Result(first.Op)
			if isRefusal(err) || err == nil && wouldWrite(c.Op, standing) {
				delete(firsts, c.Key) // those behind it must wait for its answer
				return false
			}
			c.Answer = batch.Answer{Other: bytes.Clone(standing), Err: err}
			return true
		})
	}
}

func wouldWrite(op batch.Op, standing []byte) bool {
	return op.Kind != batch.Get && bytes.Equal(op.Old, standing) // the Old of a Create is nil
}

// sendRound answers calls on distinct keys.
func (s *Store) sendRound(ctx context.Context, calls []*batch.Call) {
	err := s.transact(ctx, calls)
	for len(calls) == 1 && errors.Is(err, rpctypes.ErrLeaseNotFound) {
		err = s.transact(ctx, calls)
	}
	switch {
	case err == nil:
	case len(calls) > 1 && isRefusal(err):
		var wg sync.WaitGroup
		for i := range calls {
			wg.Go(func() { s.sendRound(ctx, calls[i:i+1]) })
		}
		wg.Wait()
	default:
		for _, c := range calls {
			c.Answer = batch.Answer{Err: err}
		}
	}
}

// isRefusal reports whether one call may have caused err, or their number or size.
func isRefusal(err error) bool {
	code := status.Code(err)
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		code = known.Code()
	}
	return code == codes.InvalidArgument || code == codes.OutOfRange || code == codes.NotFound || code == codes.PermissionDenied ||
		code == codes.ResourceExhausted && !errors.Is(err, rpctypes.ErrTooManyRequests)
}

// transact answers all of the calls or none.
func (s *Store) transact(ctx context.Context, calls []*batch.Call) (err error) {
	ops, leases := make([]clientv3.Op, len(calls)), make([]*lease, len(calls))
	defer func() {
		for i, l := range leases {
			if l != nil && (err != nil || !calls[i].Wrote) {
				l.giveBack()
			}
			if l != nil && errors.Is(err, rpctypes.ErrLeaseNotFound) {
				l.discard()
			}
		}
	}()
	if err := s.takeLeases(ctx, calls, leases); err != nil {
		return err
	}
	for i, c := range calls {
		ops[i] = opFor(c.Op, leases[i])
	}

	op := ops[0]
	if len(ops) > 1 {
		op = clientv3.OpTxn(nil, ops, declared(calls))
	}
	reply, err := ask(ctx, &s.members, func(ctx context.Context, c *clientv3.Client) (clientv3.OpResponse, error) { return c.Do(ctx, op) })
	switch {
	case err != nil:
		return err
	case len(calls) == 1:
		calls[0].Answer = answerOf(calls[0].Kind, (*pb.TxnResponse)(reply.Txn()))
	default:
		for i, c := range calls {
			c.Answer = answerOf(c.Kind, reply.Txn().Responses[i].GetResponseTxn())
		}
	}
	return nil
}

// takeLeases waits for the grants of different TTLs side by side.
func (s *Store) takeLeases(ctx context.Context, calls []*batch.Call, leases []*lease) error {
	var wg sync.WaitGroup
	errs := make([]error, len(calls))
	for i, c := range calls {
		switch {
		case c.Value == nil:
		case c.TTL == calls[0].TTL:
			if leases[i], errs[i] = s.leases.take(ctx, &s.members, c.TTL); errs[i] != nil {
				wg.Wait()
				return errs[i]
			}
		default:
			wg.Go(func() { leases[i], errs[i] = s.leases.take(ctx, &s.members, c.TTL) })
		}
	}
	wg.Wait()
	return cmp.Or(errs...)
}

// declared returns a branch that never runs, for the server to check: etcd 3.4 applies
// neither permissions nor its quota to what is nested.
func declared(calls []*batch.Call) []clientv3.Op {
	ops := make([]clientv3.Op, len(calls))
	for i, c := range calls {
		switch c.Kind {
		case batch.Get:
			ops[i] = clientv3.OpGet(c.Key)
		case batch.Delete:
			ops[i] = clientv3.OpDelete(c.Key)
		default:
			ops[i] = clientv3.OpPut(c.Key, "")
		}
	}
	return ops
}

// opFor returns a transaction that acts if its condition holds, and otherwise reads the key.
func opFor(op batch.Op, l *lease) clientv3.Op {
	read := []clientv3.Op{clientv3.OpGet(op.Key)}
	if op.Kind == batch.Get {
		return clientv3.OpTxn(nil, read, nil)
	}
	condition, action := clientv3.Compare(clientv3.CreateRevision(op.Key), "=", 0), clientv3.OpDelete(op.Key)
	if op.Kind != batch.Create {
		condition = clientv3.Compare(clientv3.Value(op.Key), "=", string(op.Old))
	}
	if op.Kind != batch.Delete {
		action = clientv3.OpPut(op.Key, string(op.Value), clientv3.WithLease(l.id))
	}
	return clientv3.OpTxn([]clientv3.Cmp{condition}, []clientv3.Op{action}, read)
}

func answerOf(kind batch.Kind, reply *pb.TxnResponse) batch.Answer {
	if read := reply.Responses[0].GetResponseRange(); read != nil {
		return batch.Answer{Other: valueOf(read.Kvs)}
	}
	return batch.Answer{Wrote: kind != batch.Delete}
}

func valueOf(records []*mvccpb.KeyValue) []byte {
	if len(records) == 0 {
		return nil
	}
	return records[0].Value
}

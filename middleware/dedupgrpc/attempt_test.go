package dedupgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

var errOutage = status.Error(codes.Unavailable, "down")

const (
	forbidsRetry = "Unavailable map[] map[dedup-ran:[true] grpc-retry-pushback-ms:[-1]]"
	allowsResume = "Unavailable map[] map[dedup-ran:[resumable]]"
)

// recovering runs the handler on a goroutine of its own, so that it also survives Goexit.
func recovering(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (resp any, err error) {
	err = errOutage
	var wg sync.WaitGroup
	wg.Go(func() {
		defer func() { _ = recover() }()
		resp, err = next(ctx, req)
	})
	wg.Wait()
	return resp, err
}

func untilCancelled(ctx context.Context) error {
	<-ctx.Done()
	return errOutage
}

var withMaxRun = []dedup.Option{dedup.WithMaxRun(time.Minute)}

func TestAHandlerThatIsCutShortKeepsItsKey(t *testing.T) {
	for name, work := range map[string]func(context.Context) error{
		"panic":  func(context.Context) error { panic("after the charge") },
		"Goexit": func(context.Context) error { runtime.Goexit(); return nil },
		"MaxRun": untilCancelled,
		"MaxRun, noticed when the lease is over": func(context.Context) error {
			time.Sleep(time.Hour)
			return errOutage
		},
	} {
		t.Run(name, func(t *testing.T) {
			serveWith(t, user, withMaxRun, func(s *service) {
				s.outer, s.work = recovering, work
				s.want(s.exchange(s.as("ann", "k")), forbidsRetry)
				s.work = nil
				s.want(s.call(s.as("ann", "k"), 0), "Unknown UNKNOWN_OUTCOME")
				s.want(s.call(s.as("ann", "k"), 1), "InvalidArgument MISMATCH")
				if p, err := s.peek(); p.Status != dedup.StatusDone || !errors.Is(err, dedup.ErrUnknownOutcome) || !errors.Is(err, dedup.ErrNoResult) {
					s.Errorf("Peek = %+v, %v", p, err)
				}
			})
			serveWith(t, user, withMaxRun, func(s *service) {
				s.outer, s.work = recovering, work
				s.want(s.exchange(s.as("ann", "k")), allowsResume)
				s.work = nil
				s.want(s.call(s.as("ann", "k"), 0), "run 2")
			}, dedupgrpc.Resumable())
		})
	}
}

func TestAPanicReachesTheOuterInterceptor(t *testing.T) {
	serve(t, func(s *service) {
		s.work = func(context.Context) error { panic("after the charge") }
		s.outer = func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			return nil, status.Error(codes.Internal, storetest.PanicOf(func() { _, _ = next(ctx, req) }))
		}
		s.want(s.statusOfCall().Message(), "after the charge")
	})
}

func TestAHandlerThatIsCutShortByCloseKeepsItsKey(t *testing.T) {
	serve(t, func(s *service) {
		s.work = untilCancelled
		var wg sync.WaitGroup
		wg.Go(func() { s.want(s.exchange(s.as("ann", "k")), forbidsRetry) })
		synctest.Wait()
		must(s, s.g.Close())
		wg.Wait()
		s.g = storetest.New(s, s.store)
		if _, err := s.peek(); !errors.Is(err, dedup.ErrUnknownOutcome) {
			s.Errorf("Peek = %v", err)
		}
	})
}

func TestAHandlerThatHasLostItsLeaseKeepsItsKey(t *testing.T) {
	serve(t, func(s *service) {
		s.work = func(ctx context.Context) error {
			claim := []byte(s.stored(record.KindDo))
			must(s, storetest.ErrOf(s.store.Delete(ctx, record.PrefixOf("dedup").Key(record.KindDo, annsKey), claim)))
			return untilCancelled(ctx)
		}
		s.want(s.exchange(s.as("ann", "k")), forbidsRetry)
		s.want(s.call(s.as("ann", "k"), 0), "Unknown UNKNOWN_OUTCOME")
	})
}

func TestAnOutcomeAfterTheContextHasEndedIsKept(t *testing.T) {
	for want, outcome := range map[string]error{"run 1 replayed": nil, "Unavailable": dedup.Final("closed", errOutage)} {
		serveWith(t, user, withMaxRun, func(s *service) {
			s.work = func(ctx context.Context) error {
				<-ctx.Done()
				return outcome
			}
			s.call(s.as("ann", "k"), 0)
			s.want(s.call(s.as("ann", "k"), 0), want)
			s.want(fmt.Sprint(s.runs.Load()), "1")
		})
	}
}

// A slowStore answers a claim after a second.
type slowStore struct{ backend.Store }

func (s slowStore) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	time.Sleep(time.Second)
	return s.Store.Create(ctx, key, value, ttl)
}

func TestAHandlerWhoseContextHasEndedDoesNotBegin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := memory.New(memory.Options{})
		t.Cleanup(func() { _ = store.Close() })
		late := storetest.New(t, slowStore{store}, dedup.WithMaxRun(time.Second), dedup.WithLogger(slog.New(slog.DiscardHandler)))
		if _, ran, err := intercept(t, late, "/shop.Orders/Place", wrapperspb.String("tea")); ran || status.Code(err) != codes.Unavailable {
			t.Errorf("too late: ran = %v, %v", ran, err)
		}
		if _, ran, err := intercept(t, storetest.New(t, store), "/shop.Orders/Place", wrapperspb.String("tea")); !ran || err != nil {
			t.Errorf("the retry: ran = %v, %v", ran, err)
		}
	})
}

// failOnce has the first run set trailer and return err.
func (s *service) failOnce(trailer metadata.MD, err error) {
	s.work = func(ctx context.Context) error {
		if s.runs.Load() > 1 {
			return nil
		}
		must(s, grpc.SetTrailer(ctx, trailer))
		return err
	}
}

func TestAFailureSaysThatTheHandlerRan(t *testing.T) {
	for name, c := range map[string]struct {
		trailer   metadata.MD
		resumable string
	}{
		"no trailer":              {nil, allowsResume},
		"its own pushback":        {metadata.Pairs("grpc-retry-pushback-ms", "7"), "Unavailable map[] map[dedup-ran:[resumable] grpc-retry-pushback-ms:[7]]"},
		"a copy of a failure":     {metadata.Pairs("dedup-ran", "true", "grpc-retry-pushback-ms", "-1"), allowsResume},
		"a copy of an unfinished": {metadata.Pairs("dedup-ran", "resumable"), allowsResume},
		"a copy of a replay":      {metadata.Pairs("idempotent-replayed", "true"), allowsResume},
	} {
		t.Run(name, func(t *testing.T) {
			serve(t, func(s *service) {
				s.failOnce(c.trailer, errOutage)
				s.want(s.exchange(s.as("ann", "k")), forbidsRetry)
				s.want(s.exchange(s.as("ann", "k")), "OK map[] map[]")
			})
			serve(t, func(s *service) {
				s.failOnce(c.trailer, errOutage)
				s.want(s.exchange(s.as("ann", "k")), c.resumable)
			}, dedupgrpc.Resumable())
		})
	}
}

func TestClientsResendAFailureOnlyIfItIsResumable(t *testing.T) {
	const policy = `{"methodConfig": [{"name": [{}], "retryPolicy": {
		"maxAttempts": 5, "initialBackoff": "0.1s", "maxBackoff": "2s", "backoffMultiplier": 2, "retryableStatusCodes": ["ABORTED", "UNAVAILABLE"]}}]}`
	inFlight, err := status.New(codes.Aborted, "another service's").WithDetails(&errdetails.ErrorInfo{Domain: "dedup", Reason: "IN_FLIGHT"})
	must(t, err)
	for client, option := range map[string]grpc.DialOption{
		"ours":          grpc.WithUnaryInterceptor(dedupgrpc.UnaryClientInterceptor()),
		"gRPC's policy": grpc.WithDefaultServiceConfig(policy),
	} {
		for name, c := range map[string]struct {
			trailer metadata.MD
			err     error
		}{
			"Unavailable":             {nil, errOutage},
			"a copy of IN_FLIGHT":     {metadata.Pairs("grpc-retry-pushback-ms", "1000"), inFlight.Err()},
			"a copy of a failure":     {metadata.Pairs("dedup-ran", "true", "grpc-retry-pushback-ms", "-1"), errOutage},
			"a copy of an unfinished": {metadata.Pairs("dedup-ran", "resumable"), errOutage},
			"a copy of a replay":      {metadata.Pairs("idempotent-replayed", "true"), errOutage},
		} {
			t.Run(client+"/"+name, func(t *testing.T) {
				serve(t, func(s *service) {
					s.conn = s.dial(option)
					s.failOnce(c.trailer, c.err)
					s.want(fmt.Sprint(s.statusOfCall().Code(), s.runs.Load()), fmt.Sprint(status.Code(c.err), 1))
				})
				serve(t, func(s *service) {
					s.conn = s.dial(option)
					s.failOnce(c.trailer, c.err)
					s.want(s.call(s.as("ann", "k"), 0), "run 2")
				}, dedupgrpc.Resumable())
			})
		}
	}
}

package dedupgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/golden"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

func (s *service) statusOfCall() *status.Status {
	return status.Convert(storetest.ErrOf(pb.NewTestServiceClient(s.conn).UnaryCall(s.as("ann", "k"), &pb.SimpleRequest{})))
}

func (s *service) peek() (dedup.Progress[*pb.SimpleResponse], error) {
	return dedupgrpc.Peek[*pb.SimpleResponse](s.Context(), s.g, "ann", pb.TestService_UnaryCall_FullMethodName, "k")
}

func TestFinalErrorsKeepTheirStatus(t *testing.T) {
	detailed, _ := status.New(codes.ResourceExhausted, "no funds").WithDetails(&errdetails.ErrorInfo{Reason: "FUNDS"})
	notFound := status.Error(codes.NotFound, "no card")
	for name, c := range map[string]struct {
		err   error
		want  string
		final bool
	}{
		"a status":                 {dedup.Final("funds", detailed.Err()), "ResourceExhausted no funds 1", true},
		"a wrapped status":         {fmt.Errorf("paying: %w", dedup.Final("card", notFound)), "NotFound paying: rpc error: code = NotFound desc = no card 0", true},
		"no status":                {fmt.Errorf("paying: %w", dedup.Final("card\xff", errors.New("no card\xff"))), "FailedPrecondition no card\uFFFD 1", true},
		"a final code":             {notFound, "NotFound no card 0", true},
		"another code":             {status.Error(codes.Unavailable, "later"), "Unavailable later 0", false},
		"no status, so no code":    {errors.New("oops"), "Unknown oops 0", false},
		"a final code and a fault": {errors.Join(notFound, status.Error(codes.Unavailable, "later")), "NotFound", false},
	} {
		t.Run(name, func(t *testing.T) {
			serve(t, func(s *service) {
				s.work = func(context.Context) error { return c.err }
				first, second := s.statusOfCall(), s.statusOfCall()
				if got := fmt.Sprint(first.Code(), " ", first.Message(), " ", len(first.Details())); !strings.HasPrefix(got, c.want) || !proto.Equal(first.Proto(), second.Proto()) {
					t.Errorf("the calls got %q and %v", got, second)
				}
				var header metadata.MD
				_, _ = pb.NewTestServiceClient(s.conn).UnaryCall(s.as("ann", "k"), &pb.SimpleRequest{}, grpc.Header(&header))
				if replayed := len(header["idempotent-replayed"]) > 0; replayed != c.final {
					t.Errorf("the header is %v", header)
				}
				if p, err := s.peek(); (s.runs.Load() == 1) != c.final || c.final && (p.Status != dedup.StatusDone || !proto.Equal(status.Convert(err).Proto(), first.Proto())) {
					t.Errorf("after %d runs, Peek = %+v, %v", s.runs.Load(), p, err)
				}
			}, dedupgrpc.FinalCodes(codes.NotFound, codes.Unknown))
		})
	}
}

// These bytes are format version 1. Never change them to make a test pass.
func TestAStoredStatusIsRead(t *testing.T) {
	serve(t, func(s *service) {
		key := record.PrefixOf("dedup").Key(record.KindDo, dedup.Key("grpc", "ann", pb.TestService_UnaryCall_FullMethodName, "k"))
		value := golden.FromHex(t, "01 46"+golden.AnyNonce+"00 0163 00016d"+"01 0805 12026e6f")
		must(t, storetest.ErrOf(s.store.Create(t.Context(), key, value, time.Hour)))
		s.want(s.statusOfCall().String(), "rpc error: code = NotFound desc = no")
	})
}

// A release that stores no metadata sends it on as unknown fields of a status, which a handler may pass up.
func TestAStatusCannotBringMetadata(t *testing.T) {
	serve(t, func(s *service) {
		p := status.New(codes.NotFound, "no").Proto()
		p.ProtoReflect().SetUnknown([]byte("\x82\x01\x06\x0a\x01a\x12\x011"))
		s.work = func(context.Context) error { return status.ErrorProto(p) }
		s.want(s.exchange(s.as("ann", "k")), "NotFound map[] map[dedup-ran:[true] grpc-retry-pushback-ms:[-1]]")
		s.want(s.exchange(s.as("ann", "k")), "NotFound map[idempotent-replayed:[true]] map[idempotent-replayed:[true]]")
	}, dedupgrpc.FinalCodes(codes.NotFound))
}

func TestAStatusThatIsTooLargeToStoreIsStillFinal(t *testing.T) {
	serve(t, func(s *service) {
		s.work = func(context.Context) error {
			return dedup.Final("card", status.Error(codes.NotFound, strings.Repeat("x", 2*dedup.MaxResult)))
		}
		s.statusOfCall()
		if _, err := s.peek(); !strings.Contains(fmt.Sprint(status.Convert(err).Details()), "card") || status.Code(err) != codes.FailedPrecondition {
			t.Errorf("Peek = %.100v", err)
		}
	}, dedupgrpc.FinalCodes(codes.NotFound))
}

func TestResumable(t *testing.T) {
	for name, outcome := range map[string]error{"run 2": nil, "NotFound": dedup.Final("card", status.Error(codes.NotFound, "no card"))} {
		serve(t, func(s *service) {
			charges := 0
			s.work = func(ctx context.Context) error {
				_, err := dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) {
					charges++
					return charges, outcome
				})
				if s.runs.Load() == 1 {
					return status.Error(codes.Internal, "as if it had crashed")
				}
				return err
			}
			s.want(s.call(s.as("ann", "k"), 0), "Internal")
			if p, err := s.peek(); p.Status != dedup.StatusUnfinished || len(p.Steps) != 1 {
				t.Errorf("Peek = %+v, %v", p, err)
			}
			s.want(s.call(s.as("ann", "k"), 9), "InvalidArgument MISMATCH")
			s.want(s.call(s.as("ann", "k"), 0), name)
			if p, err := s.peek(); charges != 1 || p.Value.GetServerId() != name && status.Convert(err).Message() != "no card" {
				t.Errorf("after %d charges, Peek = %+v, %v", charges, p, err)
			}
		}, dedupgrpc.Resumable())
	}
}

func TestWrongOptionsForFinalAndResumable(t *testing.T) {
	g := storetest.Open(t, "memory://")
	for want, wrong := range map[string]func(){
		"OptionalKey":              func() { dedupgrpc.UnaryServerInterceptor(g, user, dedupgrpc.Resumable(), dedupgrpc.OptionalKey()) },
		"not the code of an error": func() { dedupgrpc.FinalCodes(codes.OK) },
	} {
		if got := storetest.PanicOf(wrong); !strings.Contains(got, want) {
			t.Errorf("the panic is %q, want %q", got, want)
		}
	}
}

func TestAFinalCodeIsStoredUnderItsNameInGRPC(t *testing.T) {
	guard := storetest.Open(t, "memory://")
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		once := dedupgrpc.UnaryServerInterceptor(guard, dedupgrpc.Everyone, dedupgrpc.FinalCodes(code))
		ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("idempotency-key", code.String()))
		fail := func(context.Context, any) (any, error) { return nil, status.Error(code, "no") }
		_, err := once(ctx, &pb.Empty{}, &grpc.UnaryServerInfo{FullMethod: "/shop.Orders/Place"}, fail)
		if final, ok := dedup.AsFinal(err); !ok || final.Code != code.String() {
			t.Errorf("%v became %+v", code, final)
		}
	}
}

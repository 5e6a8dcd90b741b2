package dedupconnect_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/dedupconnect"
)

const forbidsRetry = "map[Dedup-Ran:[true] Grpc-Retry-Pushback-Ms:[-1]]"

func (s *shop) peek(key string) (dedup.Progress[*wrapperspb.StringValue], error) {
	return dedupconnect.Peek[*wrapperspb.StringValue](s.Context(), s.guard, "ann", place, key)
}

func TestWhichErrorsAreFinal(t *testing.T) {
	noFunds := failure(connect.CodeResourceExhausted)
	detail, err := connect.NewErrorDetail(&errdetails.ErrorInfo{Reason: "FUNDS"})
	must(t, err)
	noFunds.AddDetail(detail)
	notFound := failure(connect.CodeNotFound)
	cases := []struct {
		err            error
		words, message string
		isFinal        bool
	}{
		{dedup.Final("funds", noFunds), "resource_exhausted FUNDS", "no", true},
		{fmt.Errorf("a secret: %w", dedup.Final("funds", noFunds)), "resource_exhausted FUNDS", "no", true},
		{dedup.Final("card", errors.New("no card\xff")), "failed_precondition FINAL", "no card\uFFFD", true},
		{notFound, "not_found", "no", true},
		{connect.NewError(connect.CodeNotFound, nil), "not_found", "", true},
		{noFunds, "resource_exhausted FUNDS", "no", false},
		{errors.New("oops"), "unknown", "oops", false},
		{errors.Join(notFound, noFunds), "not_found", "no", false},
	}
	onEachWire(t, func(s *shop) {
		var outcome error
		s.work = func(context.Context, *response) error { return outcome }
		s.start(dedupconnect.FinalCodes(connect.CodeNotFound, connect.CodeUnknown))
		for i, c := range cases {
			key := fmt.Sprint(i)
			outcome = c.err
			first := s.errorOf(keyed(key))
			s.want(inWords(nil, first)+": "+first.Message()+" "+own(first.Meta()), c.words+": "+c.message+" "+forbidsRetry)
			outcome = nil
			if !c.isFinal {
				retried := s.call(keyed(key))
				s.want(retried, fmt.Sprint("run ", s.runs.Load()))
				continue
			}
			retried := s.errorOf(keyed(key))
			s.want(inWords(nil, retried)+": "+retried.Message(), c.words+" again: "+c.message)
			_, err := s.peek(key)
			s.want(inWords(nil, err), c.words)
		}
	})
}

// Calls may share one error, so even the write by which Meta makes an empty header would be a data race.
func TestAHandlersErrorIsNotChanged(t *testing.T) {
	s := newShop(t)
	shared := failure(connect.CodeNotFound)
	s.work = func(context.Context, *response) error { return shared }
	s.start()
	s.want(own(s.errorOf(keyed("k")).Meta()), forbidsRetry)
	if !reflect.DeepEqual(shared, failure(connect.CodeNotFound)) {
		t.Errorf("the error has become %#v", shared)
	}
}

func TestAnOuterInterceptorSeesTheErrorAndCannotHideThatTheHandlerRan(t *testing.T) {
	errNoCard := errors.New("no card")
	onEachWire(t, func(s *shop) {
		s.work = func(context.Context, *response) error { return dedup.Final("card", errNoCard) }
		s.outer = []connect.HandlerOption{connect.WithInterceptors(around(func(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
			_, err := next(ctx, req)
			final, _ := dedup.AsFinal(err)
			return nil, connect.NewError(connect.CodeUnavailable, fmt.Errorf("%s %t", final.Code, errors.Is(err, errNoCard)))
		}))}
		s.start()
		first, retried := s.errorOf(keyed("k")), s.errorOf(keyed("k"))
		s.want(first.Message()+" "+own(first.Meta()), "card true "+forbidsRetry)
		s.want(retried.Message()+" "+inWords(nil, retried), "card false unavailable again")
	})
}

func TestAHandlerThatPanicsKeepsItsKey(t *testing.T) {
	onEachWire(t, func(s *shop) {
		s.work = func(context.Context, *response) error { panic("after the effect") }
		s.outer = []connect.HandlerOption{recovery}
		s.start()
		s.want(own(s.errorOf(keyed("k")).Meta()), forbidsRetry)
		s.want(s.call(keyed("k")), "unknown UNKNOWN_OUTCOME")
	})
}

func TestResumable(t *testing.T) {
	for want, outcome := range map[string]error{"run 2": nil, "not_found": dedup.Final("card", failure(connect.CodeNotFound))} {
		onEachWire(t, func(s *shop) {
			charges := 0
			s.work = func(ctx context.Context, _ *response) error {
				_, err := dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) {
					charges++
					return charges, outcome
				})
				if s.runs.Load() > 1 {
					return err
				}
				outage := failure(connect.CodeUnavailable)
				outage.Meta().Set("Grpc-Retry-Pushback-Ms", "5")
				return outage
			}
			s.start(dedupconnect.Resumable())
			s.want(own(s.errorOf(keyed("k")).Meta()), "map[Dedup-Ran:[resumable] Grpc-Retry-Pushback-Ms:[5]]")
			if p, err := s.peek("k"); p.Status != dedup.StatusUnfinished || len(p.Steps) != 1 {
				s.Errorf("Peek = %+v, %v", p, err)
			}
			s.want(s.call(keyed("k")), want)
			s.want(s.call(keyed("k")), want+" again")
			if p, err := s.peek("k"); charges != 1 || (outcome == nil && p.Value.GetValue() != want) {
				s.Errorf("after %d charges, Peek = %+v, %v", charges, p, err)
			}
		})
	}
}

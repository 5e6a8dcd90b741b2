package rpc

import (
	"context"
	"fmt"
	"reflect"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/idemkey"
)

// Peek returns how far a call has got. T is the type of its response. A final error comes as one of the framework's.
func Peek[T any](ctx context.Context, f *Framework, g *dedup.Guard, caller, fullMethod, idempotencyKey string) (p dedup.Progress[T], err error) {
	id, err := idemkey.Parse(idempotencyKey)
	if err != nil {
		return p, fmt.Errorf("%w: %w", dedup.ErrInvalid, err)
	}
	if caller == "" || fullMethod == "" {
		return p, fmt.Errorf("%w: Peek needs a caller and a method", dedup.ErrInvalid)
	}
	stored, err := dedup.Peek[[]byte](ctx, g, keyOf(caller, fullMethod, id))
	// For a method "place_order", the code of gogo/protobuf gives the interceptor the name "PlaceOrder".
	service, method := splitMethod(fullMethod)
	if inGo := goName(string(method)); stored.Status == dedup.StatusAbsent && inGo != string(method) {
		stored, err = dedup.Peek[[]byte](ctx, g, keyOf(caller, "/"+string(service)+"/"+inGo, id))
	}
	p.Status = stored.Status
	p.Steps = stored.Steps
	if err != nil || p.Status != dedup.StatusDone {
		return p, f.withFinalStatus(err)
	}
	response, err := decodeResponse(stored.Value)
	if err != nil {
		return p, err
	}
	resp, err := response.Message(reflect.TypeFor[T]())
	if err != nil {
		return p, err
	}
	value, ok := resp.(T)
	if !ok {
		return p, fmt.Errorf("%w: the response is a %T, and not a %T", dedup.ErrNoResult, resp, p.Value)
	}
	p.Value = value
	return p, nil
}

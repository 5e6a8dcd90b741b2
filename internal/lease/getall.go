package lease

import (
	"cmp"

	"github.com/dedup/dedup/internal/dispatch"
)

// GetAll reads distinct keys at once, in one round trip where they are on one server. The store may read them in any order.
func (a Attempt) GetAll(keys ...string) (values [][]byte, err error) {
	values = make([][]byte, len(keys))
	get := func(i int) dispatch.Op { return dispatch.Op{Kind: dispatch.Get, Key: keys[i]} }
	a.doEach(len(keys), get, func(i int, reply dispatch.Reply) {
		values[i] = reply.Current
		err = cmp.Or(err, reply.Err)
	})
	return values, err
}

// CHECK-LABEL: @product
// CHECK-NOT: torch.aten.bmm
// CHECK: torch.aten.matmul {{.*}} -> !torch.vtensor<[2,3,4,4],f32>
!whole = !torch.vtensor<[2,3,4,4],f32>
!flat = !torch.vtensor<[6,4,4],f32>
func.func @product(%x: !whole, %y: !flat, %few: !torch.list<int>, %all: !torch.list<int>) -> !whole {
  %rows = torch.aten.view %x, %few : !whole, !torch.list<int> -> !flat
  %product = torch.aten.bmm %rows, %y : !flat, !flat -> !flat
  %r = torch.aten.view %product, %all : !flat, !torch.list<int> -> !whole
  return %r : !whole
}

// -----
// CHECK-LABEL: @a_view_that_splits_the_rows
// CHECK: torch.aten.bmm
!whole = !torch.vtensor<[6,2,2,4],f32>
!flat = !torch.vtensor<[6,4,4],f32>
func.func @a_view_that_splits_the_rows(%x: !whole, %y: !flat, %few: !torch.list<int>, %all: !torch.list<int>) -> !whole {
  %rows = torch.aten.view %x, %few : !whole, !torch.list<int> -> !flat
  %product = torch.aten.bmm %rows, %y : !flat, !flat -> !flat
  %r = torch.aten.view %product, %all : !flat, !torch.list<int> -> !whole
  return %r : !whole
}

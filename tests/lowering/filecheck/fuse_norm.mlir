// CHECK-LABEL: @rms_written_out
// CHECK: "anychip.norm"(%arg0, %arg1, %none) {centered = false, epsilon = 5.000000e-01
!x = !torch.vtensor<[4,4],f32>
!m = !torch.vtensor<[4,1],f32>
!w = !torch.vtensor<[4],f32>
func.func @rms_written_out(%x: !x, %w: !w) -> !x {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %axis = torch.constant.int -1
  %epsilon = torch.constant.float 0.5
  %axes = torch.prim.ListConstruct %axis : (!torch.int) -> !torch.list<int>
  %square = torch.aten.pow.Tensor_Scalar %x, %2 : !x, !torch.int -> !x
  %mean = torch.aten.mean.dim %square, %axes, %true, %none : !x, !torch.list<int>, !torch.bool, !torch.none -> !m
  %shifted = torch.aten.add.Scalar %mean, %epsilon, %1 : !m, !torch.float, !torch.int -> !m
  %factor = torch.aten.rsqrt %shifted : !m -> !m
  %normed = torch.aten.mul.Tensor %x, %factor : !x, !m -> !x
  %y = torch.aten.mul.Tensor %w, %normed : !w, !x -> !x
  return %y : !x
}

// -----
// CHECK-LABEL: @over_the_rows
// CHECK-NOT: anychip.norm
!x = !torch.vtensor<[4,4],f32>
!m = !torch.vtensor<[1,4],f32>
!w = !torch.vtensor<[4],f32>
func.func @over_the_rows(%x: !x, %w: !w) -> !x {
  %none = torch.constant.none
  %true = torch.constant.bool true
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %axis = torch.constant.int 0
  %epsilon = torch.constant.float 0.5
  %axes = torch.prim.ListConstruct %axis : (!torch.int) -> !torch.list<int>
  %square = torch.aten.pow.Tensor_Scalar %x, %2 : !x, !torch.int -> !x
  %mean = torch.aten.mean.dim %square, %axes, %true, %none : !x, !torch.list<int>, !torch.bool, !torch.none -> !m
  %shifted = torch.aten.add.Scalar %mean, %epsilon, %1 : !m, !torch.float, !torch.int -> !m
  %factor = torch.aten.rsqrt %shifted : !m -> !m
  %normed = torch.aten.mul.Tensor %x, %factor : !x, !m -> !x
  %y = torch.aten.mul.Tensor %w, %normed : !w, !x -> !x
  return %y : !x
}

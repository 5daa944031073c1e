// CHECK-LABEL: @subnormal
// CHECK-NOT: E-40
// CHECK: %[[LARGE:.*]] = torch.aten.add.Scalar %{{.*}}, %float1.844{{.*}}e-21
// CHECK: torch.aten.rsqrt %[[LARGE]]
// CHECK: torch.aten.where.self
!t = !torch.vtensor<[4],f32>
func.func @subnormal(%x: !t) -> !t {
  %epsilon = torch.constant.float 1.0e-40
  %one = torch.constant.int 1
  %guarded = torch.aten.add.Scalar %x, %epsilon, %one : !t, !torch.float, !torch.int -> !t
  %y = torch.aten.rsqrt %guarded : !t -> !t
  return %y : !t
}

// -----
// CHECK-LABEL: @normal
// CHECK-NOT: torch.aten.where.self
// CHECK: return
!t = !torch.vtensor<[4],f32>
func.func @normal(%x: !t) -> !t {
  %epsilon = torch.constant.float 1.2e-38
  %one = torch.constant.int 1
  %guarded = torch.aten.add.Scalar %x, %epsilon, %one : !t, !torch.float, !torch.int -> !t
  %y = torch.aten.rsqrt %guarded : !t -> !t
  return %y : !t
}
